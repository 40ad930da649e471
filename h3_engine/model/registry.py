"""The five components of a checkpoint. One that has a stack of identical layers keeps it in `blocks`."""

import copy
from collections.abc import Mapping
from typing import Any

from accelerate import init_empty_weights
from diffusers import AutoencoderKLMiniMaxH3Audio
from torch import nn

from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.model.linear import FusedLinear
from h3_engine.model.text_encoder import TextEncoder
from h3_engine.model.transformer import Transformer
from h3_engine.model.video_vae import VideoAutoencoder
from h3_engine.settings import Precision

TRANSFORMER_NAMES = ("transformer", "transformer_ref")  # FL2VA and Ref2VA
COMPONENT_NAMES = ("text_encoder", "vae", "audio_vae", *TRANSFORMER_NAMES)


def create_empty_component(
    name: str, config: Mapping[str, Any], precision: Precision, backend: KernelBackend = REFERENCE_BACKEND
) -> nn.Module:
    """Create a component on the meta device. Its `state_dict` gives the name, shape and dtype of each stored tensor."""
    component: nn.Module
    if name == "audio_vae":  # always float32: in bfloat16 its output is 20 dB too quiet
        with init_empty_weights():
            component = AutoencoderKLMiniMaxH3Audio.from_config(dict(config))
    elif name == "vae":
        component = VideoAutoencoder(config, precision, backend)
    elif name == "text_encoder":
        component = TextEncoder(config, precision, backend)
    else:
        component = Transformer(config, precision, backend)
    return component.eval().requires_grad_(False)


def set_backend(component: nn.Module, backend: KernelBackend) -> None:
    for module in component.modules():
        if "backend" in vars(module):
            vars(module)["backend"] = backend


def copy_with_backend[ModuleT: nn.Module](module: ModuleT, backend: KernelBackend) -> ModuleT:
    """Return a copy of an uncompiled block or transformer that shares its parameters and runs on `backend`."""
    replacements: dict[int, Any] = {id(parameter): parameter for parameter in module.parameters()}
    replacements |= {id(layer.backend): backend for layer in module.modules() if isinstance(layer, FusedLinear)}
    return copy.deepcopy(module, replacements)
