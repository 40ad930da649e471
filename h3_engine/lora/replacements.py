"""Whole tensors that an adapter puts in place of the transformer's, as pi-H3's do. Only a preset may use them."""

import re
from collections.abc import Mapping
from typing import Any

from h3_engine.lora.header import LoraFormatError, quote_value
from h3_engine.lora.targets import HEADS, get_layer_group, get_linear_shapes, parse_block_layer
from h3_engine.lora.types import Replacement, TensorInfo
from h3_engine.model.adaln_table import PUBLISHED_TABLE_WIDTH
from h3_engine.model.block import DIFFUSERS_LINEARS

_OUTPUT_NORM = "norm_out.norm"


def find_replacements(tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> tuple[Replacement, ...]:
    """Match each tensor to a parameter of the pruned transformer. Raise `LoraFormatError` unless all of them fit."""
    shapes = _get_replaceable_shapes(config)
    replacements = {}
    for key, tensor_info in tensors.items():
        name = re.sub(r"\.folded_bias$", ".linear.bias", key.removeprefix("transformer."))
        layer, _, parameter = name.rpartition(".")
        if (shape := shapes.get((layer, parameter))) is None or (layer, parameter) in replacements:
            raise LoraFormatError(f"holds {quote_value(key)}, which cannot replace a tensor of this checkpoint")
        if tensor_info.shape != shape or not tensor_info.dtype.is_floating_point:
            raise LoraFormatError(
                f"holds {quote_value(key)} as {tensor_info.dtype} {tensor_info.shape}, and this checkpoint needs "
                f"floating-point values of shape {shape}"
            )
        replacements[layer, parameter] = Replacement(layer, parameter, tensor_info)
    for layer, _ in replacements:
        for required in _get_fused_layers(layer):
            if (required, "weight") not in replacements:
                raise LoraFormatError(f"lacks {required}.weight, without which it cannot replace {layer}")
    return tuple(replacements.values())


def _get_replaceable_shapes(config: Mapping[str, Any]) -> dict[tuple[str, str], tuple[int, ...]]:
    shapes: dict[tuple[str, str], tuple[int, ...]] = {(_OUTPUT_NORM, "weight"): (config["hidden_size"],)}
    for layer, (out_features, in_features) in get_linear_shapes(config).items():
        group = get_layer_group(layer)
        if group in ("adaln", "heads", "blocks"):
            shapes[layer, "weight"] = out_features, PUBLISHED_TABLE_WIDTH if group == "adaln" else in_features
        if group == "adaln" or layer in HEADS:
            shapes[layer, "bias"] = (out_features,)
    return shapes


def _get_fused_layers(layer: str) -> list[str]:
    """Return the layers that share one weight with `layer` in our blocks, itself included."""
    block_index, name = parse_block_layer(layer) or (None, None)
    names = next((names for names in DIFFUSERS_LINEARS.values() if name in names), ())
    return [f"transformer_blocks.{block_index}.{each}" for each in names] or [layer]
