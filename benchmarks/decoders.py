"""The add-on decoders against diffusers' decoder, and an upscaled request against sampling at its size directly."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import h3_aoti
import h3_core
from benchmarks import baseline
from benchmarks.end_to_end import RequestCase, measure_request, time_warm_call
from benchmarks.synthetic_weights import fill_with_random_weights
from benchmarks.vae import decode_with_reference
from h3_engine.compilation.stack_specs import LIGHT_DECODER_STACK
from h3_engine.geometry import OVERLAP_LATENTS, UPSCALE_FACTOR, count_video_tokens, get_latent_shape
from h3_engine.model.addons import AddonName, create_empty_addon
from h3_engine.model.window_decoder import VideoStates, WindowDecoder
from h3_engine.schema.resolution import parse_canvas
from h3_engine.vae.addon_decoders import make_video_decoder, upscale_latents


def measure_decoders(model: h3_core.Model, width: int, height: int, num_frames: int) -> Iterator[tuple[str, float]]:
    """Yield the seconds of each network, on random weights. The upscaler's output has this size."""
    device, checkpoint = model.engine.device, model.checkpoint
    shape = get_latent_shape(num_frames, height, width)
    latents = torch.randn(1, checkpoint.configs["vae"]["latent_channels"], *shape, device=device)
    hidden_shape = count_video_tokens(num_frames, height, width), checkpoint.transformer_config["hidden_size"]
    states = VideoStates(torch.randn(hidden_shape, device=device), torch.full((1,), 0.3, device=device))

    def time_addon(name: AddonName, run: Callable[[Any], object]) -> tuple[str, float]:
        return name, round(time_warm_call(partial(run, _create_addon(model, name)), device), 4)

    def decode_latents(decoder: Any) -> list[Tensor]:
        return list(make_video_decoder(decoder).iter_frames(latents, states))

    yield time_addon("pixel_head", decode_latents)
    yield time_addon("light_decoder", decode_latents)
    yield "stock", round(_time_reference_decoder(model, latents), 4)
    yield time_addon("tiny_decoder", decode_latents)
    yield time_addon("upscaler", partial(upscale_latents, latents=latents[..., ::UPSCALE_FACTOR, ::UPSCALE_FACTOR]))


def measure_upscaling(model: h3_core.Model, case: RequestCase, directory: Path) -> Iterator[tuple[str, Any]]:
    """Yield the result of upscaling `case`, then the seconds of sampling at the doubled size directly.

    The direct request runs two steps, and each further step counts as much as its second.
    """
    measure_request(model, replace(case, steps=2, duration=2, upscale=True), directory)  # compiles and loads everything
    yield "upscaled", measure_request(model, replace(case, upscale=True), directory)
    canvas = "{}x{}".format(*(side * UPSCALE_FACTOR for side in parse_canvas(case.canvas)[0]))
    direct = measure_request(model, replace(case, canvas=canvas, steps=2), directory)
    seconds = direct["seconds"] + (case.steps - 2) * min(direct["forward"].values())
    yield "direct", {"canvas": canvas, "seconds": round(seconds, 2), "two_steps": direct}


def _create_addon(model: h3_core.Model, name: AddonName) -> Any:
    addon = create_empty_addon(name, model.checkpoint.configs, model.settings.quant, model.engine.backend)
    fill_with_random_weights(name, addon, model.engine.device)
    stacks = [stack for stack in model.stacks if stack.name == LIGHT_DECODER_STACK]
    if isinstance(addon, WindowDecoder) and stacks and model.package.patched:
        h3_aoti.patch_blocks([replace(stacks[0], blocks=list(addon.blocks))], model.package_dir)
    return addon


def _time_reference_decoder(model: h3_core.Model, latents: Tensor) -> float:
    """Warm up on one chunk, which has the shapes of all the others."""
    vae = baseline.create_reference_model(model, "vae", torch.float16)
    decode_with_reference(vae, latents[:, :, :OVERLAP_LATENTS]).sum().item()
    started = time.perf_counter()
    decode_with_reference(vae, latents)[0, 0, 0, 0].item()  # waits for the GPU
    return time.perf_counter() - started
