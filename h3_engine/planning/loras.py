"""Combines a request's LoRAs, with every check that is possible before GPU time is reserved."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from h3_engine.errors import InputError
from h3_engine.kernels.linear_methods import get_activation_dtype
from h3_engine.kernels.operands import LORA_RANK_ALIGNMENT
from h3_engine.lora.loader import read_adapter
from h3_engine.lora.sources import resolve_lora
from h3_engine.lora.targets import ADALN, get_layer_group, get_linear_shapes, parse_block_layer
from h3_engine.lora.types import ActiveLora, LoraSet
from h3_engine.model.block import DIFFUSERS_LINEARS, LORA_GAIN_COLUMNS, MAX_LORA_RANK
from h3_engine.schema.request import Lora
from h3_engine.settings import Precision, Settings
from h3_engine.weights.adaln_tables import attach_adaln_table
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.deferral import converts_on_demand
from h3_engine.weights.lora_folds import find_store, load_stored_fold, make_fold_request

MAX_TOTAL_BYTES = 12 * 2**30
_MAX_FOLD_RANK = 100  # bounds the size of a fold that does not exist yet
_FLOAT32_BYTES = 4
_TURBO_RANKS = {"blocks": 128, "refiner": 128, "adaln": 16}  # by layer group


def read_loras(loras: Sequence[Lora], transformer: str, checkpoint: Checkpoint, settings: Settings) -> list[ActiveLora]:
    """Download the LoRAs of a validated request if necessary, and parse their headers."""
    active_loras = []
    for lora in loras:
        name, path = resolve_lora(lora, settings)
        adapter = read_adapter(path, transformer, checkpoint.configs[transformer])
        active_loras.append(ActiveLora(name, adapter, lora.scale, audio_strength=lora.audio_scale))
    return active_loras


def build_lora_set(
    loras: Sequence[ActiveLora],
    transformer: str,
    checkpoint: Checkpoint,
    settings: Settings,
    weights_loaded: bool = False,
) -> LoraSet | None:
    """Check that `loras` can be applied together, and compute their memory use.

    Until the weights are loaded, a preset's fold may be missing, since loading creates it. So does a local run.
    """
    if not loras:
        return None
    merged_hashes = {lora.sha256 for lora in checkpoint.merged if transformer in lora.transformers}
    for lora in loras:
        if lora.adapter.sha256 in merged_hashes:
            hint = "choose quality" if lora.preset else "remove it"
            raise InputError(f"{lora.name} is merged into these weights already, and would count twice; {hint}.")
    loras = [attach_adaln_table(lora, transformer, checkpoint, settings) for lora in loras]
    enabled = [lora for lora in loras if lora.is_enabled]
    ranks = Counter[str]()
    for lora in enabled:
        ranks.update({target.name: len(target.rank_range) for target in lora.adapter.targets})
    for layer, rank in ranks.most_common(1):
        if rank > MAX_LORA_RANK:
            raise InputError(
                f"The ranks of {_join_names(enabled)} come to {rank} on {layer}, over the limit of {MAX_LORA_RANK}; "
                "use fewer LoRAs, or ones of lower rank."
            )
    file_bytes = sum(lora.adapter.fingerprint.size for lora in enabled)
    if file_bytes > MAX_TOTAL_BYTES:
        raise InputError(f"{_join_names(enabled)} are over {MAX_TOTAL_BYTES // 2**30} GiB together; use fewer LoRAs.")

    fold_digest, fold_bytes = _resolve_fold(enabled, transformer, checkpoint, settings, weights_loaded)
    if fold_digest is not None and any(lora.adapter.replacements for lora in enabled):
        raise InputError(
            f"Of {_join_names(enabled)}, one changes the time embedder, which the preset replaces; choose another."
        )
    resident_bytes, scratch_bytes, bytes_per_token = _compute_memory_use(
        ranks, checkpoint.configs[transformer], settings.quant
    )
    for replacement in (each for lora in enabled for each in lora.adapter.replacements):
        numel = math.prod(replacement.tensor_info.shape)
        is_block_weight = get_layer_group(replacement.layer) == "blocks"
        resident_bytes += numel * (get_activation_dtype(settings.quant).itemsize if is_block_weight else _FLOAT32_BYTES)
        scratch_bytes = max(scratch_bytes, 4 * _FLOAT32_BYTES * numel)
    return LoraSet(
        transformer, tuple(loras), fold_digest, resident_bytes + fold_bytes, file_bytes + scratch_bytes, bytes_per_token
    )


def make_typical_lora_set(config: Mapping[str, Any], precision: Precision) -> LoraSet:
    """Return a set without files that has the memory use of the turbo preset's LoRA, a 16-bit file."""
    shapes = get_linear_shapes(config)
    ranks = {layer: rank for layer in shapes if (rank := _TURBO_RANKS.get(get_layer_group(layer)))}
    file_bytes = sum(2 * rank * sum(shapes[layer]) for layer, rank in ranks.items())
    resident_bytes, scratch_bytes, bytes_per_token = _compute_memory_use(ranks, config, precision)
    return LoraSet("transformer", (), None, resident_bytes, file_bytes + scratch_bytes, bytes_per_token)


def get_zero_lora_warnings(lora_set: LoraSet | None) -> list[str]:
    return [
        f"{lora.name} has no effect: all of its up matrices are zero, as they are before training; use a later save."
        for lora in (lora_set.loras if lora_set else ())
        if lora.is_enabled and lora.adapter.is_zero
    ]


def _join_names(loras: Sequence[ActiveLora]) -> str:
    return " and ".join(f"the {lora.preset} preset's LoRA" if lora.preset else lora.name for lora in loras)


def _resolve_fold(
    loras: Sequence[ActiveLora], transformer: str, checkpoint: Checkpoint, settings: Settings, weights_loaded: bool
) -> tuple[str | None, int]:
    """Return the digest and the bytes of the extra AdaLN fold, which a LoRA on the time embedder needs."""
    fold_requests = [(lora, request) for lora in loras if (request := make_fold_request(lora.adapter, transformer))]
    if not fold_requests:
        return None, 0
    if len(fold_requests) > 1:
        names = _join_names([lora for lora, _ in fold_requests])
        raise InputError(f"{names} each change the time embedder, and a fold fits only one; keep one of them.")
    ((lora, request),) = fold_requests
    if len(set(lora.strengths)) > 1:
        raise InputError(f"{lora.name} changes the time embedder, which video and audio share; omit its audio scale.")
    config = checkpoint.configs[transformer]
    fold = load_stored_fold(find_store(checkpoint, settings), transformer, request.digest, config)
    if fold is None:
        # The strength range of every fold includes 1.
        can_convert = not weights_loaded or converts_on_demand(checkpoint, settings)
        if lora.preset and can_convert and lora.strength == 1 and checkpoint.kind != "random":
            out_features, _ = get_linear_shapes(config)[f"transformer_blocks.0.{ADALN}"]
            return request.digest, config["num_layers"] * out_features * _MAX_FOLD_RANK * _FLOAT32_BYTES
        raise InputError(
            f"{lora.name} changes the time embedder, so it needs a fold of its own; whoever runs this app can make one "
            f"with h3 convert --fold-for {lora.name}."
        )
    min_strength, max_strength = fold.strengths
    if not min_strength <= lora.strength <= max_strength:
        allowed = (
            f"of {min_strength:g}" if min_strength == max_strength else f"from {min_strength:g} to {max_strength:g}"
        )
        raise InputError(
            f"{lora.name} has a scale of {lora.strength:g}, and h3 convert --fold-for fitted its fold for other "
            f"scales; give a scale {allowed}."
        )
    return request.digest, sum(parameter.nbytes for parameter in fold.parameters())


def _compute_memory_use(
    ranks: Mapping[str, int], config: Mapping[str, Any], precision: Precision
) -> tuple[int, int, int]:
    """Return the device bytes of the packed factors, of scratch space for packing, and of activations per token."""
    shapes = get_linear_shapes(config)
    itemsize = get_activation_dtype(precision).itemsize
    is_int8 = precision == Precision.INT8
    block_ranks: dict[int, int] = {}  # a block pads all of its linears to one rank
    resident_bytes, max_layer_numel = 0, 0
    for layer, rank in ranks.items():
        block_layer = parse_block_layer(layer)
        if block_layer and block_layer[1] != ADALN:
            padded_rank = -(-rank // LORA_RANK_ALIGNMENT) * LORA_RANK_ALIGNMENT
            block_ranks[block_layer[0]] = max(block_ranks.get(block_layer[0], 0), padded_rank)
        else:
            uses_activation_dtype = get_layer_group(layer) in ("adaln", "refiner") or layer == "context_embedder"
            numel = rank * sum(shapes[layer])
            resident_bytes += numel * (itemsize if uses_activation_dtype else _FLOAT32_BYTES)
            max_layer_numel = max(max_layer_numel, numel)
    block_shapes = [shapes[f"transformer_blocks.0.{name}"] for names in DIFFUSERS_LINEARS.values() for name in names]
    out_features, in_features = map(sum, zip(*block_shapes, strict=True))
    out_features += LORA_GAIN_COLUMNS
    resident_bytes += sum(block_ranks.values()) * (out_features * itemsize + in_features * (1 if is_int8 else itemsize))

    max_rank = max(block_ranks.values(), default=0)
    # Packing handles one block or layer at a time, and holds at most four float32 copies of it.
    scratch_bytes = 4 * _FLOAT32_BYTES * max(max_rank * (out_features + in_features), max_layer_numel)
    bytes_per_token = 3 * max_rank * _FLOAT32_BYTES
    if block_ranks and not is_int8:  # int8 adds the LoRA output in the GEMM epilogue; the others materialize it twice
        bytes_per_token += 2 * 2 * config["ffn_dim"] * itemsize
    return resident_bytes, scratch_bytes, bytes_per_token
