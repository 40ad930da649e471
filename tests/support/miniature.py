"""Helpers for the tests of h3_miniature."""

import logging
import random
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKLMiniMaxH3Audio

from h3_engine.weights.configs import read_processor
from h3_engine.weights.miniature import TRAINED_DIRECTORY
from h3_miniature import optimization, scenes, text_encoder, video_vae
from h3_miniature.corpus import build_corpus


def sample_scenes():
    """Return one scene per subject."""
    rng = random.Random(0)
    return [scenes.sample_scene(subject, rng) for subject in scenes.SUBJECTS]


@cache
def get_audio_vae(directory=TRAINED_DIRECTORY):
    return AutoencoderKLMiniMaxH3Audio.from_pretrained(directory / "audio_vae")


@cache
def get_video_vae_and_filters():
    with tempfile.TemporaryDirectory() as directory:
        return video_vae.train_vae(3, torch.device("cpu"), Path(directory, "vae.pt"))


@cache
def get_corpus():
    """Return a corpus with one scene per subject and one prompt per task."""
    processor, filters = read_processor(TRAINED_DIRECTORY), get_video_vae_and_filters()[1]
    return build_corpus(text_encoder.init_text_encoder(), processor, get_audio_vae(), filters, 1)


def make_linear_model(device):
    """Return a model and its only layer, whose weight Muon trains and whose bias AdamW trains."""
    torch.manual_seed(0)
    model, layer = torch.nn.Module(), torch.nn.Sequential(torch.nn.Linear(4, 6))
    model.transformer_blocks = torch.nn.ModuleList([torch.nn.ModuleDict({"ff": layer})])
    return model.to(device), layer


def check_resumed_stage(device, directory, monkeypatch):
    def train_model(name):
        model, layer = make_linear_model(device)

        def compute_losses():
            return {"loss": (layer(torch.randn(8, 4, device=device)) - 0.5).square().mean()}

        optimization.fit_model(model, compute_losses, 150, 0.1, directory / name / "state.pt")
        assert compute_losses()["loss"] < 0.01
        return torch.nn.utils.parameters_to_vector(model.parameters())

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setitem(optimization._SAVE_INTERVAL_STEPS, device.type, 100)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(logging.getLogger(optimization.__name__), "info", raise_interrupt)  # just after the first save
        train_model("interrupted")
    assert torch.load(directory / "interrupted" / "state.pt")[0] == 100
    assert train_model("interrupted").equal(train_model("uninterrupted"))
