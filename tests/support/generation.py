"""Running requests in process, on our engine and on diffusers' pipeline."""

from typing import NamedTuple

import av
import numpy as np
import pytest
import torch

from h3_engine.schema.events import DecodedAudio, DecodedFrames, Latents
from h3_engine.schema.request import Request, StreamRequest
from tests.support.measures import compute_relative_error

CLIP_REQUEST = Request("A red ball bounces on a wooden floor.", canvas="96x64", duration=2, steps=3, seed=7)
STREAM_REQUEST = StreamRequest("A red ball bounces.", canvas="64x32", duration=3, steps=1, seed=3)


class RunOutputs(NamedTuple):
    latents: Latents | None  # a stream has none
    waveform: np.ndarray
    yuv: np.ndarray


def make_generator(seed):
    return torch.Generator().manual_seed(seed)


def collect_outputs(events):
    """Concatenate the latents, audio and frames of a run."""
    events = list(events)
    latents, audio, frames = (
        [event for event in events if isinstance(event, kind)] for kind in (Latents, DecodedAudio, DecodedFrames)
    )
    joined = [np.concatenate(arrays, 2) for arrays in zip(*((each.video, each.audio) for each in latents), strict=True)]
    return RunOutputs(
        Latents(*joined) if joined else None,
        np.concatenate([event.waveform for event in audio], 1),
        np.concatenate([event.yuv for event in frames]),
    )


def run_request(model, request):
    return collect_outputs(model.run(model.plan(request)))


def get_first_latents(events):
    return next(event for event in events if isinstance(event, Latents))


def generate_latents(model, request):
    """Return the latents of the request's first task, without decoding them."""
    return get_first_latents(model.run(model.plan(request)))


def compute_latents_error(actual, expected):
    return max(
        compute_relative_error(actual.video, expected.video), compute_relative_error(actual.audio, expected.audio)
    )


def have_equal_latents(first, second):
    return np.array_equal(first.video, second.video) and np.array_equal(first.audio, second.audio)


def count_video_frames(path):
    with av.open(str(path)) as container:
        return sum(1 for _ in container.decode(video=0))


def run_reference_pipeline(pipeline, plan):
    """Run diffusers' pipeline on the plan's decoded inputs, without its duration limits or its own resizing."""
    from diffusers.modular_pipelines import minimax_h3
    from diffusers.modular_pipelines.minimax_h3.before_encoder import MiniMaxH3Ref2VASetupStep
    from PIL import Image

    (task,) = plan.tasks
    inputs = {{0: "image", -1: "last_image"}[each.anchor]: Image.fromarray(each.image) for each in task.keyframes}
    for reference in task.references:
        waveform = None if reference.waveform is None else torch.tensor(reference.waveform)
        if reference.kind == "image":
            pipeline.register_to_config(reference_image_short_edge=min(reference.frames.shape[1:3]))
            entry = minimax_h3.MiniMaxH3ImageReference(Image.fromarray(reference.frames[0]))
        elif reference.kind == "video":
            entry = minimax_h3.MiniMaxH3VideoReference(reference.frames, audio=waveform)
        else:
            entry = minimax_h3.MiniMaxH3AudioReference(waveform)
        inputs.setdefault("references", []).append(entry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(minimax_h3.MiniMaxH3ModularPipeline, "min_duration", 2)
        patch.setattr(minimax_h3.MiniMaxH3ModularPipeline, "max_duration", 16)
        patch.setattr(MiniMaxH3Ref2VASetupStep, "_normalize_video_condition", staticmethod(lambda frames, *_: frames))
        return pipeline(
            prompt=plan.request.prompt,
            height=task.height,
            width=task.width,
            num_frames=task.num_frames,
            num_inference_steps=task.sampling.steps + 1,
            generator=make_generator(task.seed),
            output_type="pt",
            output=["latents", "audio_latents", "videos", "audio"],
            **inputs,
        )
