"""Layers that comfy-kitchen quantized, read back and packed for the engine."""

import json

import pytest
import torch

from h3_engine.errors import CheckpointError
from h3_engine.kernels.reference.hadamard import rotate_channels
from h3_engine.kernels.reference.linear import quantize_rows
from h3_engine.weights.single_file.quantization import read_formats, read_stored_weight
from h3_engine.weights.tensor_file import TensorFile
from tests.support.measures import compute_relative_error
from tests.support.single_files import encode_format, quantize_weight, write_single_file


def sample_weight(in_features, out_features=200):
    return torch.randn(out_features, in_features, generator=torch.Generator().manual_seed(in_features))


@pytest.fixture
def read_back(tmp_path):
    def read_back(tensors, metadata=None):
        path = write_single_file(tmp_path / "a.safetensors", {f"fc.{key}": x for key, x in tensors.items()}, metadata)
        header = (file := TensorFile(tmp_path, path.name)).read_header()
        return read_stored_weight(file, header, read_formats(file, header), "fc.weight")

    return read_back


@pytest.mark.parametrize(
    ("number_format", "in_features", "rounding_error"),
    [
        ("int8", 768, 0.009),
        ("int8", 192, 0.009),  # groups of 64, as in the AdaLN layers
        ("unrotated int8", 256, 0.009),
        ("fp8", 256, 0.03),
        ("nvfp4", 176, 0.11),  # neither the rows nor the scales' columns fill their last tile
    ],
)
def test_weight_equals_comfy_kitchen_dequantization(read_back, number_format, in_features, rounding_error):
    weight = sample_weight(in_features)
    tensors, expected = quantize_weight(weight, number_format)
    actual = read_back(tensors).dequantize()
    assert compute_relative_error(actual, expected) < 1e-6
    assert compute_relative_error(actual, weight) < rounding_error


def test_int8_codes_are_kept_where_rotation_matches(read_back):
    tensors, _ = quantize_weight(sample_weight(5376), "int8")
    tensors["weight"][0] = (tensors["weight"][0] // 2).index_fill(0, torch.tensor(3), -128)  # rounding would move it
    stored = read_back(tensors)
    codes, scale = stored.get_exact_codes()
    assert codes.sort().values.equal(tensors["weight"].sort().values)
    assert compute_relative_error(rotate_channels(codes * scale[:, None]), stored.dequantize()) < 1e-6


@pytest.mark.parametrize("in_features", [7168, 14336])
def test_int8_of_other_rotation_is_rounded_once_more(read_back, in_features):
    """docs/guides/single-files.md states this error."""
    tensors, expected = quantize_weight(sample_weight(in_features, 64), "int8")
    stored = read_back(tensors)
    assert stored.get_exact_codes() is None
    codes, scale = quantize_rows(stored.dequantize())
    assert 0.0085 < compute_relative_error(rotate_channels(codes * scale[:, None]), expected) < 0.01


def test_format_in_header_with_nested_options(read_back):
    tensors, expected = quantize_weight(sample_weight(64), "int8")
    del tensors["comfy_quant"]
    options = {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}}
    stored = read_back(tensors, {"_quantization_metadata": json.dumps({"layers": {"fc": options}})})
    assert compute_relative_error(stored.dequantize(), expected) < 1e-6


def test_older_fp8_layouts(read_back):
    tensors, expected = quantize_weight(sample_weight(64), "fp8")
    codes, scale = tensors["weight"], tensors["weight_scale"]
    assert read_back({"weight": codes, "scale_weight": scale}).dequantize().equal(expected)
    assert read_back({"weight": codes}).dequantize().equal(codes.float())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comfy_quant": encode_format(format="asym_w4a8_int8")}, "as 'asym_w4a8_int8', which is not supported"),
        ({"comfy_quant": encode_format(format="nvfp4")}, "is torch.int8 with the quantization format nvfp4"),
        ({"comfy_quant": encode_format(format="int8_tensorwise", convrot=True)}, "in groups of '256'"),
        ({"comfy_quant": torch.zeros(4, dtype=torch.uint8)}, "corrupt quantization settings"),
        ({"comfy_quant": None}, "with the quantization format None"),
        ({"weight_scale": None}, "has no valid scales"),
        ({"weight_scale": torch.ones(200, 4)}, "scales of another shape"),
    ],
)
def test_unsupported_layer_is_rejected(read_back, changes, message):
    tensors = quantize_weight(sample_weight(64), "int8")[0] | changes
    with pytest.raises(CheckpointError, match=message):
        read_back({key: tensor for key, tensor in tensors.items() if tensor is not None})
