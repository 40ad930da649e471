"""Groups a file's tensors into (down, up) pairs, and checks each against the layer that it targets."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from h3_engine.lora.header import (
    EXTRA_HEADS_REASON,
    LoraFormatError,
    make_unsupported_error,
    quote_value,
)
from h3_engine.lora.targets import KeyAlias, get_key_aliases, get_layer_group, get_linear_shapes
from h3_engine.lora.types import TensorInfo
from h3_engine.model.adaln_table import MAX_TABLE_WIDTH, is_pruned

_WRAPPER_PREFIXES = "base_model|model|diffusion_model|pipe|dit|unet|transformer|transformer_ref"
_LORA_KEY = re.compile(
    rf"(?P<prefix>(?:(?:{_WRAPPER_PREFIXES})\.){{0,5}}(?:lora_unet_|lora_transformer_(?!blocks_))?)"
    r"(?P<module>[\w.]{1,200}?)\."
    r"(?:alpha|lora[._](?P<side>[ABab]|down|up)(?:(?:\.(?P<adapter>[\w-]{1,100}))?\.weight|(?<=[ab])))"
)
_ROLES = {"A": "down", "a": "down", "down": "down", "B": "up", "b": "up", "up": "up", None: "alpha"}


@dataclass(frozen=True)
class LoraPair:
    """The tensors that a file stores for one module."""

    prefix: str
    module: str  # the module name in the file
    adapter_name: str | None  # peft's name for the adapter, usually "default"
    alias: KeyAlias
    down: TensorInfo
    up: TensorInfo
    alpha: TensorInfo | None

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def is_for_transformer_ref(self) -> bool:
        return "transformer_ref." in self.prefix


def find_pairs(tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> list[LoraPair]:
    """Return the pairs for the transformer with `config`. Raise `LoraFormatError` unless every key is used."""
    aliases, shapes = get_key_aliases(config), get_linear_shapes(config)
    modules: dict[tuple[str, str], dict[str, TensorInfo]] = {}
    adapter_names = set()
    for key, tensor_info in tensors.items():
        if not (match := _LORA_KEY.fullmatch(key)):
            raise LoraFormatError(
                f"holds {quote_value(key)}, which is not a LoRA tensor; use a file with only LoRA weights"
            )
        if match["module"] not in aliases:
            raise LoraFormatError(
                f"holds {quote_value(key)}, for a layer that this checkpoint lacks; use a LoRA made for it"
            )
        if match["side"]:
            adapter_names.add(match["adapter"])
        tensors_by_role = modules.setdefault((match["prefix"], match["module"]), {})
        role = _ROLES[match["side"]]
        if role in tensors_by_role or len(adapter_names) > 1:
            raise LoraFormatError(
                f"holds more than one adapter (at {quote_value(key)}); save each in a file of its own"
            )
        tensors_by_role[role] = tensor_info
    if not modules:
        raise LoraFormatError("holds no tensors; use a file with LoRA weights")

    pairs = []
    seen_layers = set()
    for (prefix, module), tensors_by_role in modules.items():
        if missing := [role for role in ("down", "up") if role not in tensors_by_role]:
            raise LoraFormatError(f"has no {missing[0]} matrix for {module}, so it is incomplete; export it again")
        pair = LoraPair(
            prefix,
            module,
            next(iter(adapter_names)),
            aliases[module],
            tensors_by_role["down"],
            tensors_by_role["up"],
            tensors_by_role.get("alpha"),
        )
        if is_pruned(config) and get_layer_group(pair.alias.layers[0]) == "time_embedder":
            raise LoraFormatError("changes the time embedder, which a pruned checkpoint lacks; use an unpruned one")
        _check_shapes(pair, *shapes[pair.alias.layers[0]])
        for layer in pair.alias.layers:
            if (pair.is_for_transformer_ref, layer) in seen_layers:
                raise LoraFormatError(f"changes {layer} under two names; export it again in one layout")
            seen_layers.add((pair.is_for_transformer_ref, layer))
        pairs.append(pair)
    return pairs


def find_adaln_width(pairs: Sequence[LoraPair]) -> int | None:
    """Return `in_features` of the AdaLN pairs, or None if there are none."""
    widths = sorted({pair.down.shape[1] for pair in pairs if get_layer_group(pair.alias.layers[0]) == "adaln"})
    if len(widths) > 1:
        raise LoraFormatError(f"has AdaLN inputs of both {widths[0]} and {widths[1]} channels; export it again")
    return widths[0] if widths else None


def _check_shapes(pair: LoraPair, out_features: int, in_features: int) -> None:
    down, up = pair.down.shape, pair.up.shape
    if not (len(down) == len(up) == 2 and down[0] == up[1] > 0):
        shapes = f"{quote_value(down)} and {quote_value(up)}"
        raise LoraFormatError(
            f"has shapes {shapes} for {pair.module}, which are not the factors of a LoRA; export it again"
        )
    if not (pair.down.dtype.is_floating_point and pair.up.dtype.is_floating_point):
        raise LoraFormatError(f"stores {pair.module} as integers; use a copy in bf16, fp16 or fp32")
    out_features *= len(pair.alias.layers)
    if (up[0], down[1]) == (out_features, in_features):
        return
    group = get_layer_group(pair.alias.layers[0])
    if group == "adaln" and up[0] == out_features and 0 < down[1] <= MAX_TABLE_WIDTH:
        return  # it was trained on a pruned checkpoint
    if group == "heads" and down[1] == in_features and up[0] > out_features:
        raise make_unsupported_error(EXTRA_HEADS_REASON)
    raise LoraFormatError(
        f"is for a {pair.module} of {up[0]}x{down[1]}, and this checkpoint's is {out_features}x{in_features}; "
        "use a LoRA made for it"
    )
