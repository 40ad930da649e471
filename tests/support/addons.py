"""Add-on files in their released layouts, with seeded random weights at the test checkpoint's size."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from h3_engine.kernels.backend import REFERENCE_BACKEND
from h3_engine.model.addons import create_empty_addon
from h3_engine.settings import Precision
from h3_engine.weights.conversion.addon_tensors import convert_addon, get_source_shapes
from h3_engine.weights.random_init import create_generator, sample_parameter
from h3_engine.weights.tensor_file import TensorFile

TAEH3_PATH = "real/taehv/taeh3.safetensors"  # in the shared data


def make_addon_tensors(name, configs, seed=0):
    """Return the tensors of the add-on's file. Those of a pixel head have their keys in a pi-H3 adapter."""
    shapes = get_source_shapes(create_empty_addon(name, configs, Precision.FP32))
    tensors = {
        key: sample_parameter(key, torch.empty(shape, device="meta"), create_generator(seed, key))
        for key, shape in shapes.items()
        if key != "time_table"
    }
    if name != "pixel_head":
        return tensors
    return {
        f"dwd_pixel_refiner.{key}".replace("dwd_pixel_refiner.modulation.", "dwd_norm_out.linear."): tensor
        for key, tensor in tensors.items()
    }


def write_addon_file(directory, name, configs):
    save_file(make_addon_tensors(name, configs), path := directory / f"{name}.safetensors")
    return path


def load_addon_file(path, name, configs, precision=Precision.FP32, backend=REFERENCE_BACKEND, **extra_tensors):
    module = create_empty_addon(name, configs, precision, backend)
    module.load_state_dict(convert_addon(name, module, TensorFile(path.parent, path.name), extra_tensors), assign=True)
    return module


def encode_with_taeh3(path, frames):
    """Encode float RGB (17n + 5, 3, height, width) with the encoder in taeh3's file, to normalized H3 latents."""
    weights = {key.removeprefix("encoder."): tensor.float() for key, tensor in load_file(path).items()}

    def apply_conv(name, x, stride=1):
        weight = weights[f"{name}.weight"]
        return F.conv2d(x, weight, weights.get(f"{name}.bias"), stride, padding=weight.shape[-1] // 2)

    def encode_chunk(chunk):
        x = apply_conv(0, F.pixel_unshuffle(F.pad(chunk, (0, 0, 0, 0, 0, 0, 3, 0)), 2)).relu()
        for index, merged_frames in ((2, 2), (7, 2), (12, 1)):
            x = apply_conv(f"{index}.conv", x.unflatten(0, (-1, merged_frames)).flatten(1, 2))
            x = apply_conv(index + 1, x, stride=2)
            for block in range(index + 2, index + 5):
                inner = apply_conv(f"{block}.conv.0", torch.cat([x, F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1))], 1)).relu()
                x = (x + apply_conv(f"{block}.conv.4", apply_conv(f"{block}.conv.2", inner).relu())).relu()
        return apply_conv(17, x)

    return torch.cat([encode_chunk(chunk) for chunk in frames.split(17)]).transpose(0, 1)[None]
