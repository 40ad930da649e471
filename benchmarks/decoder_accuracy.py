"""Compares every decoder with the released one and with taeh3 on the same latents, which exposes a wrong load."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import h3_core
from h3_engine.media.yuv import rgb_to_yuv420
from h3_engine.model.addons import AddonName
from h3_engine.pipeline import stages
from h3_engine.planning.addons import is_addon_available, prepare_addon
from h3_engine.planning.input_reader import DECODING_READER
from h3_engine.planning.presets import get_preset_names, load_presets
from h3_engine.schema.events import DecodedFrames, Latents

MIN_PLAUSIBLE_PSNR = 20  # dB in YUV. A decoder of the same clip is well above it, and a wrong one far below.
_LABELS = {"vae": "the full decoder", "light_decoder": "the light decoder", "tiny_decoder": "taeh3"}


def compare_decoders(model: h3_core.Model, latents: Tensor, prompt: str) -> Iterator[dict[str, Any]]:
    """Yield a result for each decoder that the checkpoint has. A pixel head decodes its own clip of `prompt`."""
    names: list[AddonName] = []
    for name in ("tiny_decoder", "light_decoder"):
        if is_addon_available(name, model.checkpoint, model.settings):
            try:
                model.engine.weights.load_addon(prepare_addon(name, model.checkpoint, model.settings, DECODING_READER))
                names.append(name)
            except h3_core.CheckpointError as error:
                yield {"setting": f"{_LABELS[name]} cannot be loaded. {error}"}
    reference_names = ["vae", *(name for name in names if name == "tiny_decoder")]

    def compare_frames(label: str, frames: Tensor, latents: Tensor, other_names: list[str]) -> dict[str, Any]:
        scores = {
            f"dB from {_LABELS[name]}": compute_psnr(frames, _decode_to_yuv(model, name, latents))
            for name in other_names
        }
        verdict = " (TOO DIFFERENT; check its file)" if min(scores.values()) < MIN_PLAUSIBLE_PSNR else ""
        return {"setting": label + verdict, **scores}

    for name in names:
        other_names = [other for other in reference_names if other != name]
        yield compare_frames(_LABELS[name], _decode_to_yuv(model, name, latents), latents, other_names)
    for preset in _list_pixel_head_presets(model):
        try:
            events = list(model.run(model.plan(h3_core.Request(prompt, duration=2, preset=preset, seed=0))))
        except h3_core.CheckpointError as error:
            yield {"setting": f"the pixel head of {preset} cannot be loaded. {error}"}
            continue
        yuv = np.concatenate([event.yuv for event in events if isinstance(event, DecodedFrames)])
        (video,) = (torch.tensor(event.video, device=latents.device) for event in events if isinstance(event, Latents))
        yield compare_frames(f"the pixel head of {preset}", torch.tensor(yuv) / 255, video, reference_names)


def compute_psnr(actual: Tensor, expected: Tensor) -> float:
    """Return decibels, for values in [0, 1]."""
    return -10 * math.log10(float((actual - expected).square().mean()) + 1e-20)


def _decode_to_yuv(model: h3_core.Model, name: str, latents: Tensor) -> Tensor:
    """Return the frames as YUV in 0 to 1, on the CPU."""
    batches = stages.decode_video(model.engine, latents, name)
    return torch.cat([rgb_to_yuv420(batch).cpu() for batch in batches]) / 255


def _list_pixel_head_presets(model: h3_core.Model) -> list[str]:
    presets = load_presets(model.settings, model.checkpoint)
    variants = ((name, presets[name].get("transformer")) for name in get_preset_names(model.checkpoint, model.settings))
    return [name for name, preset in variants if preset is not None and preset.decoder == "pixel_head"]
