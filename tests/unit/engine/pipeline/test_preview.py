from dataclasses import replace

import numpy as np
import pytest
import torch

from h3_engine.pipeline import clip
from h3_engine.pipeline.preview import fit_latent_rgb_factors
from h3_engine.schema.events import Progress
from h3_engine.vae.decoder import FullDecoder
from tests.support.generation import CLIP_REQUEST, collect_outputs, make_generator


@pytest.fixture(scope="module")
def plan(model):
    return model.plan(replace(CLIP_REQUEST, canvas="128x64"))


def get_previews(events):
    return [event.preview for event in events if isinstance(event, Progress) and event.preview is not None]


def test_rgb_factors_are_fitted_once_on_demand(model, plan, monkeypatch):
    calls, factors = [], np.zeros((25, 3), np.float32)
    monkeypatch.setattr(clip, "fit_latent_rgb_factors", lambda *_: calls.append(1) or factors)
    monkeypatch.setattr(model.engine, "latent_rgb_factors", None)
    assert not get_previews(model.run(plan))
    assert not calls
    for _ in range(2):
        assert get_previews(model.run(plan, previews=True))
    assert len(calls) == 1


@pytest.mark.slow
def test_previews_show_clean_estimate_without_changing_latents(model, plan):
    events = list(model.run(plan, previews=True))
    previews, latents = get_previews(events), collect_outputs(events).latents.video
    assert [(preview.shape, preview.dtype) for preview in previews] == [((8, 4, 8, 3), np.uint8)] * 3
    assert np.array_equal(latents, collect_outputs(model.run(plan)).latents.video)
    factors = model.engine.latent_rgb_factors
    expected = (np.moveaxis(latents[0, :, -1], 0, -1) @ factors[:-1] + factors[-1]).clip(0, 1) * 255
    assert np.abs(previews[-1][-1] - expected).max() < 0.6


@pytest.mark.slow
@torch.no_grad()
def test_rgb_factors_predict_decoder_on_other_latents(model):
    decoder = FullDecoder(model.engine.weights.components["vae"])
    patches = torch.randn(24, 8, 8, generator=make_generator(5))
    latents = patches.repeat_interleave(2, 1).repeat_interleave(2, 2)[None, :, None].expand(-1, -1, 7, -1, -1)
    factors, (frames,) = fit_latent_rgb_factors(decoder, 24, torch.device("cpu")), decoder.iter_frames(latents)
    expected = torch.nn.functional.avg_pool2d(frames.mean(1), 32).flatten(1).T.numpy()
    predicted = patches.flatten(1).T.numpy() @ factors[:-1] + factors[-1]
    assert ((predicted - expected) ** 2).mean() < 0.5 * expected.var(axis=0).mean()
