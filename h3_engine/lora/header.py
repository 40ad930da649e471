"""Reads a safetensors header, and rejects adapter types that are not a plain LoRA."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from h3_engine.lora.types import TensorInfo

MAX_FILE_BYTES = 6 * 2**30  # rank 128 in float32 on every linear layer is 5.1 GB
MAX_HEADER_BYTES = 16 * 2**20

UNQUANTIZED_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I32": torch.int32,
    "I64": torch.int64,
}

PIXEL_HEAD_KEY = re.compile(r"(transformer\.)?dwd_")  # these tensors of a pi-H3 adapter are loaded as an add-on
# A file with a whole AdaLN weight is a pi-H3 adapter, in which every tensor but the LoRA's replaces the model's own.
_WHOLE_ADALN_KEY = re.compile(r"(transformer\.)?transformer_blocks\.\d+\.adaln_proj\.linear\.weight")
_NATIVE_WHOLE_ADALN_KEY = re.compile(r"(diffusion_model\.)?blocks\.\d+\.adaln_proj\.linear\.weight")

EXTRA_HEADS_REASON = "has extra output heads, as PDD (Acc) adapters do"
SECOND_TIME_EMBEDDER_REASON = "needs a second time embedder, as flow-map adapters such as HyperFlow do"

# The first pattern that matches any tensor key gives the reason for rejecting the file.
_UNSUPPORTED_KEY_PATTERNS = {
    r"dora_scale|lora_magnitude_vector": "is a DoRA",
    r"\.lokr_": "is a LoKr",
    r"\.hada_": "is a LoHa",
    r"\.b?oft_": "is an OFT",
    r"\.lora_mid\.": "is a LoCon",
    r"adaln_(t_table|basis|mean|affine)|time_embedder\.table": "replaces the AdaLN table of a pruned checkpoint",
    r"gate_compress": "has gates for its own sparse attention, as FastH3 does",
    r"(^|\.)((audio_)?proj_out|(video|audio)_out)\.(set_)?weight$": EXTRA_HEADS_REASON,
    r"(endpoint|delta)_time_embedder": SECOND_TIME_EMBEDDER_REASON,
    r"\.(diff|diff_b|set_weight|set_bias)$": "changes full weights or biases (.diff, .diff_b, .set_weight)",
    r"\.lora_(B|up)\.(\w+\.)?bias$": "changes biases",
    r"^(lora_te\d?_|text_encoders?[._]|te\.)": "changes the text encoder",
}
_UNSUPPORTED_METADATA_KEYS = {
    "base_schedule": "carries its own list of noise levels, as FlashGen does",
    "pdd_config": EXTRA_HEADS_REASON,
}


class LoraFormatError(Exception):
    """An invalid LoRA file. The message is a predicate; the loader puts the file's name in front of it."""


def make_unsupported_error(reason: str) -> LoraFormatError:
    return LoraFormatError(f"{reason}, which is not supported; use a plain LoRA for MiniMax-H3")


def quote_value(value: object) -> str:
    """Quote and truncate untrusted `value` for a single-line error message."""
    return repr(str(value)[:120])


@dataclass(frozen=True)
class Header:
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    replacements: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if file.peek(1)[:1] != b"{":
            raise LoraFormatError(
                "is not a safetensors file, the only supported format; use the LoRA's .safetensors file"
            )
        if header_size > MAX_HEADER_BYTES:
            raise LoraFormatError(
                f"has a header over {MAX_HEADER_BYTES // 2**20} MiB; save it again with less metadata"
            )
        header_json = file.read(header_size)
    try:
        with safe_open(path, "numpy") as validated_file:  # validates the offsets but does not expose them
            metadata = validated_file.metadata() or {}
        entries = json.loads(header_json)
    except (SafetensorError, ValueError, RecursionError):
        raise LoraFormatError("is corrupt or truncated; download or upload it again") from None
    entries = {key: entry for key, entry in entries.items() if key != "__metadata__" and not PIXEL_HEAD_KEY.match(key)}
    lora_keys = {key for key in entries if "lora" in key or key.endswith(".alpha")}
    if lora_keys and any(map(_NATIVE_WHOLE_ADALN_KEY.fullmatch, entries)):
        raise LoraFormatError(
            "replaces whole tensors under ComfyUI's names, as pi-H3's int8 files do; choose the preset fast or "
            "instant, which downloads pi-H3 with diffusers' names"
        )
    if not (lora_keys and any(map(_WHOLE_ADALN_KEY.fullmatch, entries))):
        lora_keys = set(entries)

    for pattern, reason in _UNSUPPORTED_KEY_PATTERNS.items():
        if any(map(re.compile(pattern).search, lora_keys)):
            raise make_unsupported_error(reason)
    for key, reason in _UNSUPPORTED_METADATA_KEYS.items():
        if key in metadata:
            raise make_unsupported_error(reason)

    tensors = {}
    for key, entry in entries.items():
        if entry["dtype"] not in UNQUANTIZED_DTYPES:
            raise LoraFormatError(f"stores {quote_value(key)} as {entry['dtype']}; use a copy in bf16, fp16 or fp32")
        start, stop = (8 + header_size + offset for offset in entry["data_offsets"])
        tensors[key] = TensorInfo(UNQUANTIZED_DTYPES[entry["dtype"]], tuple(entry["shape"]), start, stop)
    replacements = {key: tensors.pop(key) for key in entries if key not in lora_keys}
    return Header(tensors, metadata, replacements)
