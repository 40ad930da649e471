"""Converts an add-on's released file to its state dict. A missing, stray or misshapen tensor is refused by name."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from h3_engine.errors import CheckpointError
from h3_engine.lora.header import PIXEL_HEAD_KEY, quote_value
from h3_engine.lora.types import select_rows
from h3_engine.model.addons import AddonName
from h3_engine.model.linear import FusedLinear
from h3_engine.weights.conversion.rules import get_conversion_rules
from h3_engine.weights.single_file.quantization import (
    COMPANION_SUFFIXES,
    get_weight_shape,
    read_formats,
    read_stored_weight,
)
from h3_engine.weights.tensor_file import TensorFile

# The keys of each file that belong to other networks.
_IGNORED_KEYS: dict[AddonName, str] = {
    "light_decoder": r"encoder\.|quant_conv\.|latents_(mean|std)$",
    "pixel_head": f"(?!{PIXEL_HEAD_KEY.pattern})",
    "tiny_decoder": r"encoder\.",
}
# Substitutions that turn a file's keys into the source names of the conversion rules.
_RENAMES: dict[AddonName, dict[str, str]] = {
    "light_decoder": {r"^(decoder\.)?(transformer_(?=blocks\.))?": ""},
    "pixel_head": {r"^transformer\.": "", r"^dwd_pixel_refiner\.": "", r"^dwd_norm_out\.linear\.": "modulation."},
    "upscaler": {r"^upscaler\.": ""},
}


def convert_addon(
    name: AddonName, module: nn.Module, file: TensorFile, extra_tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the state dict of the empty `module`. `extra_tensors` are those of its sources that `file` lacks."""
    header = file.read_header()
    formats = read_formats(file, header)
    shapes = {key: get_weight_shape(header, key) for key in header.tensors}
    file_keys = match_tensors(name, module, shapes, file.name, provided=extra_tensors)

    def read_source(source_name: str) -> Tensor:
        if source_name in extra_tensors:
            return extra_tensors[source_name]
        tensor = read_stored_weight(file, header, formats, file_keys[source_name]).dequantize()
        return _reorder_rows(source_name, tensor, module)

    outputs: dict[str, Tensor] = {}
    for rule in get_conversion_rules(module):
        outputs.update(zip(rule.output_names, rule.convert(*map(read_source, rule.source_names)), strict=True))
    return outputs


def match_tensors(
    name: AddonName,
    module: nn.Module,
    file_shapes: Mapping[str, tuple[int, ...]],
    file_name: str,
    provided: Iterable[str] = (),
) -> dict[str, str]:
    """Return the file's key for each source name. Raise unless the file holds exactly the tensors of `module`."""
    expected, file_keys = get_source_shapes(module), dict[str, str]()
    description = name.replace("_", " ")
    for key, shape in file_shapes.items():
        layer, _, suffix = key.rpartition(".")
        is_companion = suffix in COMPANION_SUFFIXES and f"{layer}.weight" in file_shapes
        if is_companion or (name in _IGNORED_KEYS and re.match(_IGNORED_KEYS[name], key)):
            continue
        source_name = key
        for pattern, replacement in _RENAMES.get(name, {}).items():
            source_name = re.sub(pattern, replacement, source_name)
        if source_name not in expected or source_name in file_keys:
            raise CheckpointError(
                f"{file_name} has the tensor {quote_value(key)}, which the {description} does not have."
            )
        if shape != expected[source_name]:
            raise CheckpointError(
                f"{key} in {file_name} has the shape {list(shape)}, and the {description} of this checkpoint needs "
                f"{list(expected[source_name])}."
            )
        file_keys[source_name] = key
    if missing := sorted(expected.keys() - file_keys.keys() - set(provided)):
        raise CheckpointError(f"{file_name} lacks the tensor {missing[0]} of the {description}.")
    return file_keys


def get_source_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that the add-on `module` is converted from."""
    shapes: dict[str, tuple[int, ...]] = {}
    for rule in get_conversion_rules(module):
        (source_name,) = rule.source_names
        owner, _, key = rule.output_names[0].rpartition(".")
        layer = module.get_submodule(owner)
        if isinstance(layer, FusedLinear) and key != "bias":
            shapes[source_name] = layer.out_features, layer.in_features
        else:
            shapes[source_name] = tuple(layer.get_parameter(key).shape)
    return shapes


def _reorder_rows(source_name: str, tensor: Tensor, module: Any) -> Tensor:
    """Sol-H3-VAE interleaves Q, K and V per head, and puts SwiGLU's gate first."""
    if ".to_qkv." in source_name:
        num_heads = module.config["decoder_num_attention_heads"]
        return torch.cat([select_rows(tensor, qkv_index, num_heads, gate_first=False) for qkv_index in range(3)])
    return select_rows(tensor, None, 1, gate_first=".ff.w1." in source_name)
