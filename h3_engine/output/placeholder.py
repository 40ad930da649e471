"""Writes a blank mp4 with the size, length and settings of a planned clip, so that a dry run can plan with it."""

from pathlib import Path

import numpy as np

from h3_engine.geometry import count_audio_samples
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.output.clip_writer import make_plan_settings
from h3_engine.plan.plans import ClipPlan

_NOISE_AMPLITUDE = 0.01  # since silence may be reported as a fault of an input


def write_placeholder(plan: ClipPlan, path: Path) -> None:
    (width, height), num_frames = plan.output.delivered_size, plan.output.num_delivered_frames
    noise = np.random.default_rng(0).standard_normal((2, count_audio_samples(num_frames)), np.float32)
    gray_frame = np.full((height * 3 // 2, width), 128, np.uint8)
    with Mp4Writer(path, width, height, num_frames, make_plan_settings(plan)) as writer:
        writer.add_audio(noise * _NOISE_AMPLITUDE)
        writer.add_frames(np.broadcast_to(gray_frame, (num_frames, *gray_frame.shape)))
