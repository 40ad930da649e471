"""Trainer conventions that tensor shapes do not reveal: each pair's scale, and the row order of fused layers."""

import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from h3_engine.lora.header import SECOND_TIME_EMBEDDER_REASON, LoraFormatError, make_unsupported_error, quote_value
from h3_engine.lora.key_parser import LoraPair

PEFT_WEIGHTS_FILE, PEFT_CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"
MAX_ALPHA = 1e5
_MAX_PATTERNS = 2000
_LAYER_NAME = re.compile(r"\^?(?:[\w.]|\\\.){1,200}\$?")
RAVEN_PREFIX = "base_model.model.dit."
_DIFFSYNTH_PREFIXES = ("", "pipe.dit.")
_LIGHTX2V_RANK = 128
# The only published file that omits alpha although alpha differs from its rank.
_KNOWN_ALPHAS = {"minimax_h3_fl2v_turbo_4step_v0.1.safetensors": 8.0}
_ALPHA_HINT = "save it with an .alpha tensor for each layer"


def parse_peft_config(metadata: Mapping[str, str], config_file: bytes | None, component: str) -> dict[str, Any]:
    """Return peft's config from the header `metadata`, where diffusers writes it, or else from `config_file`."""
    text = metadata.get("lora_adapter_metadata") or config_file or "{}"
    try:
        config = {key.removeprefix(f"{component}."): value for key, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        raise LoraFormatError("comes with peft settings that are not a JSON object; export it again") from None
    if "alpha" in config:  # TaoMate's name for it
        config.setdefault("lora_alpha", config["alpha"])
    if config.get("use_dora"):
        raise make_unsupported_error("is a DoRA")
    if "flowmap_gate_value" in config:
        raise make_unsupported_error(SECOND_TIME_EMBEDDER_REASON)
    return config


def find_scales(
    pairs: Sequence[LoraPair],
    file_bytes: Tensor,
    metadata: Mapping[str, str],
    peft: Mapping[str, Any],
    file_name: str,
    default_alpha: float | None,
) -> tuple[list[float], str]:
    """Return alpha / rank for each pair, and a description of where alpha was found."""
    declared = {_parse_alpha(metadata[key]) for key in ("alpha", "lora_alpha") if key in metadata}
    if any(pair.alpha for pair in pairs):
        for pair in pairs:
            if pair.alpha is None and (declared - {pair.rank} or "lora_alpha" in peft):
                raise LoraFormatError(f"has alphas for some layers but none for {pair.module}; {_ALPHA_HINT}")
        return [_read_layer_alpha(pair, file_bytes) / pair.rank for pair in pairs], "each layer's own"
    if "lora_alpha" in peft:
        return _compute_peft_scales(pairs, peft), "from peft's settings"
    if len(declared) > 1:
        raise LoraFormatError(f"states two different alphas in its header; {_ALPHA_HINT}")

    candidates = {
        "the header": declared.pop() if declared else None,
        "the preset": default_alpha,
        "its publisher": _KNOWN_ALPHAS.get(file_name),
    }
    for origin, alpha in candidates.items():
        if alpha is not None:
            return [_compute_shared_scale(pairs, alpha)] * len(pairs), f"{alpha:g}, from {origin}"
    if file_name == PEFT_WEIGHTS_FILE and pairs[0].prefix == "base_model.model.":
        raise LoraFormatError(
            f"keeps its alpha in {PEFT_CONFIG_FILE}, which is missing; give its Hub id or keep the two together, "
            "or rename it to take alpha as equal to the rank"
        )
    is_bare_peft_dump = all(pair.adapter_name and not pair.prefix and not pair.alias.is_native for pair in pairs)
    if is_bare_peft_dump and {pair.rank for pair in pairs} == {_LIGHTX2V_RANK}:
        raise LoraFormatError(
            "states no alpha, and files of its layout are published with 8 and with 128, so it could run 16 times too "
            'strong; keep its published name, or add "alpha" to its header'
        )
    return [1.0] * len(pairs), "not stated, so equal to the rank"


def _parse_alpha(value: Any) -> float:
    try:
        if 0 < float(value) <= MAX_ALPHA:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise LoraFormatError(
        f"has an alpha of {quote_value(value)}, not a number above 0 and up to {MAX_ALPHA:g}; export it again"
    )


def _read_layer_alpha(pair: LoraPair, file_bytes: Tensor) -> float:
    if pair.alpha is None:
        return pair.rank
    if math.prod(pair.alpha.shape) != 1:
        raise LoraFormatError(f"has an alpha for {pair.module} that is not one number; export it again")
    return _parse_alpha(pair.alpha.read_tensor(file_bytes).item())


def _compute_shared_scale(pairs: Sequence[LoraPair], alpha: float) -> float:
    """Return the scale for a file with a single `alpha`. With mixed ranks, `alpha` must equal the most common rank."""
    ranks = [pair.rank for pair in pairs]
    most_common_rank = max(statistics.multimode(ranks))
    if len(set(ranks)) > 1 and alpha != most_common_rank:
        raise LoraFormatError(
            f"has ranks from {min(ranks)} to {max(ranks)} but one alpha, {alpha:g}, so its scales are unclear; "
            f"{_ALPHA_HINT}"
        )
    return alpha / most_common_rank


def _compute_peft_scales(pairs: Sequence[LoraPair], peft: Mapping[str, Any]) -> list[float]:
    patterns = peft.get("alpha_pattern") or {}
    # peft treats these as regular expressions. An untrusted one could backtrack for hours, so accept only plain names.
    if not isinstance(patterns, dict) or len(patterns) > _MAX_PATTERNS or not all(map(_LAYER_NAME.fullmatch, patterns)):
        raise LoraFormatError(f"has an alpha_pattern that is not a table of layer names; {_ALPHA_HINT}")
    alphas = {pattern.replace("\\", "").rstrip("$"): alpha for pattern, alpha in patterns.items()}

    def compute_scale(pair: LoraPair) -> float:
        segments = pair.module.split(".")
        names = {f"^{pair.module}", *(".".join(segments[start:]) for start in range(len(segments)))}
        alpha = next((alpha for name, alpha in alphas.items() if name in names), peft["lora_alpha"])
        return _parse_alpha(alpha) / pair.rank ** (0.5 if peft.get("use_rslora") else 1)

    return [compute_scale(pair) for pair in pairs]


def find_base_transformer(pair: LoraPair, metadata: Mapping[str, str]) -> str | None:
    """Return the transformer that the LoRA was trained on, if its keys or its header name one."""
    base_version = metadata.get("ss_base_model_version", "").lower()
    if pair.is_for_transformer_ref or "ref2va" in base_version:
        return "transformer_ref"
    # ai-toolkit writes "minimax_h3" for FL2VA, and "minimax_h3_ref2va" for Ref2VA.
    is_ai_toolkit_fl2va = base_version == "minimax_h3" and pair.prefix == "diffusion_model."
    return "transformer" if is_ai_toolkit_fl2va or "fl2va" in base_version else None


def is_interleaved(pair: LoraPair, metadata: Mapping[str, str]) -> bool:
    """Return whether a fused QKV is ordered q, k, v per head, instead of all q, all k, all v."""
    declared = metadata.get("qkv_layout")
    if declared in ("grouped", "contiguous"):
        return declared == "grouped"
    if declared is None:
        if not pair.alias.is_native or pair.adapter_name is None or pair.prefix == RAVEN_PREFIX:
            return False
        if pair.prefix in _DIFFSYNTH_PREFIXES:
            return True
    raise LoraFormatError(
        'does not show whether its fused QKV is interleaved by head; set "qkv_layout" in its header to "grouped" if '
        'it is, as in DiffSynth, or else to "contiguous"'
    )


def is_gate_first(pair: LoraPair, metadata: Mapping[str, str], peft: Mapping[str, Any]) -> bool:
    """Return whether the SwiGLU gate precedes the value: with native names, or if SimpleTuner's flag is set."""
    if pair.alias.is_native:
        return True
    key = "swiglu_gate_first"
    declared = str(metadata.get(key, metadata.get(f"transformer.{key}", peft.get(key, False)))).lower()
    if declared not in ("true", "1", "false", "0"):
        raise LoraFormatError(
            f"has {key} = {quote_value(declared)}, so its row order is unclear; set it to true or false"
        )
    return declared in ("true", "1")
