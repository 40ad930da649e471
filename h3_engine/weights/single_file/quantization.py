"""ComfyUI's quantized layers: a `weight` of codes, tensors of scales beside it, and a JSON object with the format."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from h3_engine.errors import CheckpointError
from h3_engine.kernels.reference.hadamard import GROUP_SIZE, get_group_size, make_hadamard
from h3_engine.lora.header import Header, quote_value
from h3_engine.weights.tensor_file import TensorFile

FORMAT_SUFFIX = "comfy_quant"
FORMATS_METADATA_KEY = "_quantization_metadata"
# The scales of activations are unused: activations are quantized per token at run time.
COMPANION_SUFFIXES = (
    *(FORMAT_SUFFIX, "weight_scale", "weight_scale_2", "pre_quant_scale", "input_scale"),
    *("scale_weight", "scale_input"),  # the names in older fp8 files
)
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_FORMAT_DTYPES = {
    "int8_tensorwise": torch.int8,
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "nvfp4": torch.uint8,
}
_ROTATION_SIZES = (4, 16, 64, 256, 1024)
_NVFP4_BLOCK_SIZE = 16
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MAX_FORMAT_BYTES = 4096


@dataclass(frozen=True)
class StoredWeight:
    """A tensor as a file stores it. An unquantized one has only `values`."""

    values: Tensor  # for NVFP4, uint8 with two codes per byte
    scale: Tensor | None = None  # float32 (rows, blocks per row)
    rotation_size: int = 0  # the number of columns that were rotated together, if any
    column_scale: Tensor | None = None  # (columns,): multiplies the layer's input

    def map_rows(self, select: Callable[[Tensor], Tensor]) -> "StoredWeight":
        return replace(self, values=select(self.values), scale=None if self.scale is None else select(self.scale))

    def dequantize(self, device: torch.device | str = "cpu") -> Tensor:
        """Return the weight on `device`. It is float32 if it was quantized."""
        values = self.values.to(device)
        if self.scale is None:
            return values
        weight = _decode_e2m1(values) if values.dtype == torch.uint8 else values.float()
        weight.view(*self.scale.shape, -1).mul_(self.scale.to(device)[..., None])
        if self.rotation_size:
            weight = (self._reverse_groups(weight) @ make_hadamard(self.rotation_size, weight.device)).flatten(1)
        return weight if self.column_scale is None else weight.mul_(self.column_scale.to(device))

    def get_exact_codes(self) -> tuple[Tensor, Tensor] | None:
        """Return the int8 codes and row scales of `Int8LinearMethod`, or None if it rotates other groups."""
        if self.scale is None or self.values.dtype != torch.int8 or self.column_scale is not None:
            return None
        if self.rotation_size != get_group_size(self.values.shape[1]):
            return None
        return self._reverse_groups(self.values).flatten(1), self.scale.flatten()

    def _reverse_groups(self, weight: Tensor) -> Tensor:
        """ComfyUI's Hadamard matrix is `make_hadamard`'s with its columns reversed."""
        return weight.unflatten(1, (-1, self.rotation_size)).flip(-1)


def read_formats(file: TensorFile, header: Header) -> dict[str, dict[str, Any]]:
    """Return the options of each quantized layer, by layer name. Raise `CheckpointError` for an unsupported format."""
    try:
        formats = dict(json.loads(header.metadata.get(FORMATS_METADATA_KEY, "{}")).get("layers", {}))
        for key, tensor_info in header.tensors.items():
            layer, _, suffix = key.rpartition(".")
            if suffix == FORMAT_SUFFIX:
                if tensor_info.stop - tensor_info.start > _MAX_FORMAT_BYTES:
                    raise ValueError(f"{key} is too long")
                formats[layer] = json.loads(file.read_tensor(tensor_info).numpy().tobytes())
        formats = {layer: {**options.get("params", {}), **options} for layer, options in formats.items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{file.name} has corrupt quantization settings; fetch it again.") from error
    for layer, options in formats.items():
        if (name := str(options.get("format"))) not in _FORMAT_DTYPES:
            raise CheckpointError(
                f"{file.name} stores {quote_value(layer)} as {quote_value(name)}, which is not supported; use a file "
                "in bf16, fp8, int8 or NVFP4."
            )
    return formats


def get_weight_shape(header: Header, key: str) -> tuple[int, ...]:
    """Return the shape of the tensor `key` after dequantization."""
    dtype, shape, *_ = header.tensors[key]
    return (shape[0], 2 * shape[1]) if dtype == torch.uint8 and len(shape) == 2 else shape


def read_stored_weight(file: TensorFile, header: Header, formats: dict[str, dict[str, Any]], key: str) -> StoredWeight:
    """Read the tensor `key` with its scales. `formats` comes from `read_formats`."""
    values = file.read_tensor(header.tensors[key])
    layer, _, suffix = key.rpartition(".")
    options = formats.get(layer, {}) if suffix == "weight" else {}

    def read_companion(*suffixes: str) -> Tensor | None:
        keys = [f"{layer}.{name}" for name in suffixes if suffix == "weight" and f"{layer}.{name}" in header.tensors]
        return file.read_tensor(header.tensors[keys[0]]).float() if keys else None

    def make_error(problem: str) -> CheckpointError:
        return CheckpointError(f"{key} in {file.name} {problem}, so its format is not supported.")

    scale = read_companion("weight_scale", "scale_weight")
    column_scale = read_companion("pre_quant_scale")
    if values.is_floating_point() and scale is None and column_scale is None and not options:
        return StoredWeight(values.float() if values.dtype in _FP8_DTYPES else values)
    expected_dtypes = (_FORMAT_DTYPES[options["format"]],) if options else _FP8_DTYPES
    if values.dtype not in expected_dtypes or values.ndim != 2:
        raise make_error(f"is {values.dtype} with the quantization format {options.get('format')}")
    row_count, column_count = get_weight_shape(header, key)
    rotation_size = options.get("convrot_groupsize", GROUP_SIZE) if options.get("convrot") else 0
    if rotation_size and (rotation_size not in _ROTATION_SIZES or column_count % rotation_size):
        raise make_error(f"is rotated in groups of {quote_value(rotation_size)}")
    if scale is None or (column_scale is not None and column_scale.shape != (column_count,)):
        raise make_error("has no valid scales")
    try:
        if values.dtype != torch.uint8:
            scale = scale.reshape(-1, 1).expand(row_count, 1)
        elif (tensor_scale := read_companion("weight_scale_2")) is not None:
            scale = _untile_scales(scale, row_count, column_count // _NVFP4_BLOCK_SIZE) * tensor_scale.reshape(())
        else:
            raise make_error("has no weight_scale_2")
    except RuntimeError as error:
        raise make_error("has scales of another shape") from error
    return StoredWeight(values, scale, rotation_size, column_scale)


def _untile_scales(tiled: Tensor, row_count: int, column_count: int) -> Tensor:
    """Undo cuBLAS's layout: tiles of 128x4, in which (row, column) is at [row % 32, row // 32, column]."""
    tiles = tiled.reshape(-(-row_count // 128), -(-column_count // 4), 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:row_count, :column_count]


def _decode_e2m1(packed: Tensor) -> Tensor:
    """The even column is in the high nibble."""
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=packed.device)
    code_values = torch.cat([magnitudes, -magnitudes])
    return torch.cartesian_prod(code_values, code_values)[packed.int()].flatten(1)
