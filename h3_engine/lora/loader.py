"""Reads a LoRA file strictly: every key must match a layer, or the file is rejected with the reason."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from h3_engine.errors import InputError
from h3_engine.lora.formats import (
    PEFT_CONFIG_FILE,
    PEFT_WEIGHTS_FILE,
    RAVEN_PREFIX,
    find_base_transformer,
    find_scales,
    is_gate_first,
    is_interleaved,
    parse_peft_config,
)
from h3_engine.lora.header import MAX_FILE_BYTES, LoraFormatError, read_header
from h3_engine.lora.key_parser import LoraPair, find_adaln_width, find_pairs
from h3_engine.lora.replacements import find_replacements
from h3_engine.lora.targets import SWIGLU
from h3_engine.lora.types import Adapter, LoraTarget, TensorInfo, map_file
from h3_engine.model.adaln_table import PUBLISHED_TABLE_WIDTH
from h3_engine.model.registry import TRANSFORMER_NAMES
from h3_engine.schema.stream_config import FEW_STEP_KEY, StreamConfig, read_stream_config
from h3_engine.utils.checksums import CHECKSUM_KEY, is_damaged
from h3_engine.utils.fingerprints import FileFingerprint, compute_file_sha256
from h3_engine.utils.paths import check_input_file, get_display_name

MAX_CONFIG_BYTES = 2**20
_MAX_ABS_VALUE = 1e6


class WrongTransformerError(InputError):
    """The file's keys are for the checkpoint's other transformer."""


def read_adapter(
    path: Path,
    transformer: str,
    config: Mapping[str, Any],
    alpha: float | None = None,
    allow_replacements: bool = False,
) -> Adapter:
    """Validate the file for `transformer`. `alpha` applies if the file declares none. Cached until the file changes."""
    with _translate_format_errors(path):
        config_path = path.with_name(PEFT_CONFIG_FILE)
        peft_json = None
        if path.name == PEFT_WEIGHTS_FILE and config_path.exists():
            check_input_file(config_path, MAX_CONFIG_BYTES)
            peft_json = config_path.read_bytes()
        fingerprint = FileFingerprint.from_path(path)
        return _parse_adapter(
            path.absolute(), fingerprint, transformer, json.dumps(config), alpha, peft_json, allow_replacements
        )


def read_matching_adapters(path: Path, configs: Mapping[str, Mapping[str, Any]]) -> dict[str, Adapter]:
    """Read the file for each transformer in `configs` that it can apply to. Most files do not name a transformer."""
    adapters = {}
    for transformer in TRANSFORMER_NAMES:
        if transformer in configs:
            with suppress(WrongTransformerError):
                adapters[transformer] = read_adapter(path, transformer, configs[transformer])
    return adapters


def targets_time_embedder(path: Path) -> bool:
    """Return whether the file changes the time embedder, from its header alone."""
    with _translate_format_errors(path):
        return any("time_embedder" in key for key in read_header(path).tensors)


@contextmanager
def _translate_format_errors(path: Path) -> Iterator[None]:
    check_input_file(path, MAX_FILE_BYTES)
    try:
        yield
    except LoraFormatError as error:
        raise InputError(f"{get_display_name(path)} {error}.") from None


@lru_cache(maxsize=32)
def _parse_adapter(
    path: Path,
    fingerprint: FileFingerprint,
    transformer: str,
    config_json: str,
    default_alpha: float | None,
    peft_json: bytes | None,
    allow_replacements: bool,
) -> Adapter:
    config = json.loads(config_json)
    header = read_header(path)
    display_name = get_display_name(path)
    if header.replacements and not allow_replacements:
        raise LoraFormatError(
            "replaces whole tensors, as pi-H3 does, so only a preset can use it; choose fast or instant, or define one"
        )
    replacements = find_replacements(header.replacements, config)
    all_pairs = find_pairs(header.tensors, config)
    if replacements and find_adaln_width(all_pairs) not in (None, PUBLISHED_TABLE_WIDTH):
        raise LoraFormatError("both replaces AdaLN and has factors for another AdaLN input; export it again")
    # diffusers can save a LoRA for each transformer in one file. Any other file may be for either transformer.
    use_ref_pairs = transformer == "transformer_ref" and any(pair.is_for_transformer_ref for pair in all_pairs)
    pairs = [pair for pair in all_pairs if pair.is_for_transformer_ref == use_ref_pairs]
    if not pairs:
        raise WrongTransformerError(f"{display_name} is for the Ref2VA transformer; use it with references.")

    file_bytes = map_file(path, fingerprint.size)
    peft = parse_peft_config(header.metadata, peft_json, "transformer_ref" if use_ref_pairs else "transformer")
    scales, alpha_origin = find_scales(pairs, file_bytes, header.metadata, peft, path.name, default_alpha)
    targets = [
        target
        for pair, scale in zip(pairs, scales, strict=True)
        for target in _make_targets(pair, scale, file_bytes, header.metadata, peft, config["num_attention_heads"])
    ]

    for pair in pairs:
        _check_values(pair.module, (pair.down, pair.up), file_bytes)
    for replacement in replacements:
        _check_values(replacement.layer, (replacement.tensor_info,), file_bytes)

    if is_damaged(path):
        raise LoraFormatError(f"does not match its checksum; copy it again or, after an edit, remove {CHECKSUM_KEY}")
    sha256 = compute_file_sha256(path)
    layout = _describe_layout(pairs, targets, has_both_transformers=len(pairs) < len(all_pairs))
    stream_config = read_stream_config(header.metadata, display_name)
    if stream_config is None and pairs[0].prefix == RAVEN_PREFIX:
        stream_config = StreamConfig()
    few_step_config = read_stream_config(header.metadata, display_name, FEW_STEP_KEY)
    return Adapter(
        path,
        fingerprint,
        sha256,
        tuple(targets),
        layout,
        alpha_origin,
        stream_config,
        few_step_config,
        adaln_width=find_adaln_width(pairs),
        base_transformer=find_base_transformer(pairs[0], header.metadata),
        is_zero=not (replacements or any(pair.up.read_tensor(file_bytes).any() for pair in pairs)),
        replacements=replacements,
    )


def _make_targets(
    pair: LoraPair,
    scale: float,
    file_bytes: Tensor,
    metadata: Mapping[str, str],
    peft: Mapping[str, Any],
    num_heads: int,
) -> list[LoraTarget]:
    """Return the pair's target, or three for a fused QKV."""
    layers = pair.alias.layers
    target = LoraTarget(layers[0], pair.down, pair.up, scale, range(pair.rank))
    if len(layers) == 3:
        target = target._replace(qkv_groups=num_heads if is_interleaved(pair, metadata) else 1)
        return [
            _trim_zero_ranks(target._replace(name=name, qkv_index=index), file_bytes)
            for index, name in enumerate(layers)
        ]
    return [target._replace(gate_first=layers[0].endswith(SWIGLU) and is_gate_first(pair, metadata, peft))]


def _trim_zero_ranks(target: LoraTarget, file_bytes: Tensor) -> LoraTarget:
    """Recover rank r where a converter fused q, k and v of rank r into a block-diagonal pair of rank 3r."""
    _, up = target.get_views(file_bytes)
    nonzero_ranks = up.any(dim=0).nonzero().flatten().tolist() or [0]
    return target._replace(rank_range=range(nonzero_ranks[0], nonzero_ranks[-1] + 1))


def _check_values(layer: str, tensors: Iterable[TensorInfo], file_bytes: Tensor) -> None:
    for tensor_info in tensors:
        if not all(abs(float(bound)) <= _MAX_ABS_VALUE for bound in tensor_info.read_tensor(file_bytes).aminmax()):
            raise LoraFormatError(
                f"has values in {layer} that are not finite or exceed {_MAX_ABS_VALUE:g}; use an earlier save"
            )


def _describe_layout(pairs: list[LoraPair], targets: list[LoraTarget], has_both_transformers: bool) -> str:
    traits = {
        "native names": any(pair.alias.is_native for pair in pairs),
        "diffusers names": not all(pair.alias.is_native for pair in pairs),
        "fused QKV": any(target.qkv_index is not None for target in targets),
        "interleaved by head": any(target.qkv_groups > 1 for target in targets),
        "SwiGLU gate first": any(target.gate_first for target in targets),
        "a second LoRA for the other transformer": has_both_transformers,
    }
    return ", ".join(trait for trait, is_present in traits.items() if is_present)
