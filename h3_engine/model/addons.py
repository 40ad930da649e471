"""Add-ons: optional networks that are not part of a checkpoint, and are loaded when a request first needs them."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.kernels.linear_methods import get_activation_dtype
from h3_engine.model.tiny_decoder import TinyDecoder
from h3_engine.model.upscaler import LatentUpscaler
from h3_engine.model.window_decoder import LightDecoder, PixelHead
from h3_engine.settings import Precision

AddonName = Literal["light_decoder", "pixel_head", "tiny_decoder", "upscaler"]
Configs = Mapping[str, Mapping[str, Any]]  # a checkpoint's, by component

RELEASED_VAE_LAYERS = 36
RELEASED_WINDOW_LAYERS = {"light_decoder": 24, "pixel_head": 8}
_RELEASED_UPSCALER = {"channels": 512, "num_blocks": 12}
# For the miniature and other small checkpoints.
_SMALL_WINDOW_LAYERS = 2
SMALL_UPSCALER = {"channels": 32, "num_blocks": 2}


def has_released_vae(configs: Configs) -> bool:
    """Return whether the checkpoint's latents are MiniMax-H3's, for which the published add-ons were trained."""
    return configs["vae"]["decoder_num_layers"] == RELEASED_VAE_LAYERS


def create_empty_addon(
    name: AddonName, configs: Configs, precision: Precision, backend: KernelBackend = REFERENCE_BACKEND
) -> nn.Module:
    """Create an add-on on the meta device, at the size that goes with the checkpoint's `configs`."""
    config, is_released = dict(configs["vae"]), has_released_vae(configs)
    addon: nn.Module
    if name == "tiny_decoder":
        addon = TinyDecoder(config["latent_channels"], precision)
    elif name == "upscaler":
        with torch.device("meta"):
            addon = LatentUpscaler(config | (_RELEASED_UPSCALER if is_released else SMALL_UPSCALER))
        addon.to(get_activation_dtype(precision))
    else:
        config["decoder_num_layers"] = RELEASED_WINDOW_LAYERS[name] if is_released else _SMALL_WINDOW_LAYERS
        config["transformer_hidden_size"] = (configs.get("transformer") or configs["transformer_ref"])["hidden_size"]
        addon = (LightDecoder if name == "light_decoder" else PixelHead)(config, precision, backend)
    return addon.eval().requires_grad_(False)
