"""The video VAE against diffusers' with the same weights: time, and the difference between their outputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.modular_pipelines.minimax_h3.encoders import encode_vae_condition
from torch import Tensor

import h3_aoti
import h3_core
from benchmarks import baseline
from benchmarks.decoder_accuracy import compute_psnr
from benchmarks.synthetic_media import make_noise_frames
from benchmarks.synthetic_weights import convert_in_memory
from h3_engine.geometry import get_latent_shape
from h3_engine.model.registry import create_empty_component
from h3_engine.model.video_vae import PIXEL_MEAN, PIXEL_STD
from h3_engine.utils.timers import benchmark_interleaved
from h3_engine.vae.decoder import FullDecoder
from h3_engine.vae.encoder import encode_video
from h3_engine.vae.normalization import to_channel_tensor

NUM_ENCODED_FRAMES = 22


def decode_with_reference(vae: Any, latents: Tensor) -> Tensor:
    """Decode with diffusers' VAE to (3, frames, height, width) in [0, 1]."""
    std, mean = (to_channel_tensor(values, latents) for values in (vae.config.latents_std, vae.config.latents_mean))
    pixels = vae.decode(latents * std + mean).sample.float()
    return (pixels * to_channel_tensor(PIXEL_STD, pixels) + to_channel_tensor(PIXEL_MEAN, pixels)).clamp(0, 1)[0]


def encode_with_reference(vae: Any, frames: np.ndarray) -> Tensor:
    pixels = torch.tensor(frames, device=vae.device).permute(3, 0, 1, 2)[None]
    return encode_vae_condition(vae, pixels, PIXEL_MEAN, PIXEL_STD)


def measure_vae(model: h3_core.Model, width: int, height: int, num_frames: int) -> dict[str, Any]:
    device, config = model.engine.device, model.checkpoint.configs["vae"]
    reference = baseline.create_reference_model(model, "vae", torch.float16)
    vae: Any = create_empty_component("vae", config, model.settings.quant, model.engine.backend)
    convert_in_memory(vae, reference.state_dict()).to(device)
    stacks = [replace(model.stacks[1], blocks=list(vae.blocks))]
    h3_aoti.patch_blocks(stacks, model.package_dir)
    outputs: dict[str, Tensor] = {}

    def time_both(run_reference: Callable[[], Tensor], run_ours: Callable[[], Tensor]) -> dict[str, float]:
        calls = {
            "stock": lambda: outputs.update(stock=run_reference()),
            "ours": lambda: outputs.update(ours=run_ours()),
        }
        return {name: round(s, 3) for name, s in benchmark_interleaved(calls, device, rounds=1, min_seconds=0).items()}

    shape = get_latent_shape(num_frames, height, width)
    latents = torch.randn(1, reference.config.latent_channels, *shape, device=device)
    decode = time_both(
        partial(decode_with_reference, reference, latents),
        lambda: torch.cat(list(FullDecoder(vae).iter_frames(latents)), 1).clamp(0, 1),
    )
    results = {"decode": decode | {"psnr": round(compute_psnr(outputs["ours"], outputs["stock"]), 1)}}
    clip = make_noise_frames(width, height, NUM_ENCODED_FRAMES)
    for name, frames in (("encode_video", clip), ("encode_picture", clip[:1])):
        encode = time_both(
            partial(encode_with_reference, reference, frames), partial(encode_video, vae, frames, device)
        )
        error = (outputs["ours"].cpu() - outputs["stock"]).norm() / outputs["stock"].norm()
        results[name] = encode | {"error": round(float(error), 5)}
    baseline.require_compiled(stacks)
    return {"canvas": f"{width}x{height}", "frames": num_frames, **results}
