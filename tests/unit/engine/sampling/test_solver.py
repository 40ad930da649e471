import pytest
import torch

from h3_engine.sampling.params import SamplingParams
from h3_engine.sampling.solver import get_step_sigmas, make_scheduler
from h3_engine.schema.stream_config import StreamConfig


def test_default_stream_sigmas_match_raven():
    video, audio = zip(*get_step_sigmas(SamplingParams.from_stream_config(StreamConfig())), strict=True)
    assert video == pytest.approx((1, 36 / 37, 12 / 13, 0.8))
    assert audio == pytest.approx((1, 0.9, 0.75, 0.5))


def test_schedule_is_continuous_at_full_strength():
    params = SamplingParams("test", steps=3, video_shift=12, audio_shift=3, sparse=False)
    assert torch.allclose(make_scheduler(12, params, 1 - 1e-9).sigmas, make_scheduler(12, params, 1).sigmas)
