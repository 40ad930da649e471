"""Files written by release 0.1 still open, and give the results that they gave then."""

import json
import os
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import h3_core
from h3_core import Lora, Request, StreamRequest
from h3_engine.media.mp4 import read_settings
from h3_studio.cli import main
from tests.support.cache import REPO_ROOT

RELEASE_DATA = REPO_ROOT / "tests" / "data" / "release_0_1"
PROMPT = "A red ball bounces to the right."
REQUEST = Request(PROMPT, canvas="64x32", duration=2, seed=1, steps=2)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return {"H3_CACHE": str(tmp_path_factory.mktemp("cache")), "H3_MODEL_REPO": "miniature", "H3_QUANT": "fp32"}


def load_model(environment):
    return h3_core.load(replace(h3_core.read_settings(environment), device="cpu"), compiled=False)


@pytest.fixture(scope="module")
def model(environment):
    return load_model(environment)


def assert_latents_match(model, request, directory, expected_name, tolerance=1e-3):
    """The tolerance is a relative L2 error. It covers the rounding of other CPUs and torch versions."""
    model.generate(request, directory / "clip.mp4", directory / "latents.safetensors")
    actual = load_file(directory / "latents.safetensors")
    for name, expected in load_file(RELEASE_DATA / "expected" / f"{expected_name}.safetensors").items():
        assert np.linalg.norm(actual[name] - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.slow
def test_weight_store_loads_without_conversion(environment, tmp_path):
    with tarfile.open(RELEASE_DATA / "store.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored_files = {path: path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file()}
    model = load_model(environment | {"H3_MODEL_REPO": str(tmp_path / "store"), "H3_QUANT": "int8"})
    assert_latents_match(model, REQUEST, tmp_path, "store_latents", tolerance=0.03)  # int8 amplifies rounding
    assert {path: path.read_bytes() for path in stored_files} == stored_files


@pytest.mark.slow
def test_saved_latents_can_be_extended(model, tmp_path):
    request = Request(PROMPT, extend=RELEASE_DATA / "latents.safetensors", duration=2, seed=2, steps=2)
    assert_latents_match(model, request, tmp_path, "extended_latents")


@pytest.mark.parametrize("name", ["settings_v1.mp4", "settings_v2.mp4", "settings_v3.mp4"])
def test_mp4_settings_are_read_completely(name):
    expected = json.loads((RELEASE_DATA / "expected" / "settings.json").read_text())[name]
    assert read_settings(RELEASE_DATA / name) == expected


def test_presets_file_gives_same_latents(environment, tmp_path):
    model = load_model(environment | {"H3_PRESETS": str(RELEASE_DATA / "presets.toml")})
    assert_latents_match(model, replace(REQUEST, preset="styled", steps=None), tmp_path, "preset_latents")


def test_rates_give_same_estimate(model):
    shutil.copytree(RELEASE_DATA / "rates", model.settings.cache / "rates")
    estimate = model.estimate(model.plan(REQUEST))
    assert estimate.calibrated
    assert estimate.seconds == pytest.approx(0.299204, rel=1e-4)


def test_trained_lora_gives_same_latents(model, tmp_path):
    request = replace(REQUEST, loras=(Lora(RELEASE_DATA / "run" / "lora.safetensors"),))
    assert_latents_match(model, request, tmp_path, "lora_latents")


def test_causal_lora_header_configures_stream(model, tmp_path):
    loras = (Lora(RELEASE_DATA / "causal_lora.safetensors"),)
    with model.stream(StreamRequest(PROMPT, canvas="64x32", duration=2, loras=loras), tmp_path / "a.mp4") as stream:
        assert list(stream)
    expected = read_settings(RELEASE_DATA / "settings_v3.mp4")["stream"]["recipe"]
    assert (expected["steps"], expected["window"], expected["video_shift"]) == (2, 1, 5)
    assert read_settings(tmp_path / "a.mp4")["stream"]["recipe"] == expected


def run_training(environment, monkeypatch, config_path, run_directory, *options):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return main(["train", str(RELEASE_DATA / "clips"), "-o", str(run_directory), f"--config={config_path}", *options])


def read_losses(path):
    return [json.loads(line)["loss"] for line in path.read_text().splitlines()]


def test_causal_training_config_is_accepted(environment, monkeypatch, tmp_path):
    assert run_training(environment, monkeypatch, RELEASE_DATA / "causal.toml", tmp_path / "run", "--dry-run") == 0


@pytest.mark.slow
def test_training_run_resumes_with_same_losses(model, environment, monkeypatch, tmp_path, capsys):
    for path in model.settings.cache.glob("miniature-v*/*/*.safetensors"):
        os.utime(path, (0, 0))  # as when the run was recorded: the checkpoint's fingerprint includes its mtimes
    shutil.copytree(RELEASE_DATA / "run", tmp_path / "run")
    (tmp_path / "run.toml").write_text((RELEASE_DATA / "run.toml").read_text().replace("steps = 2", "steps = 4"))
    assert run_training(environment, monkeypatch, tmp_path / "run.toml", tmp_path / "run") == 0
    assert "Resuming from step 2." in capsys.readouterr().err
    expected = read_losses(RELEASE_DATA / "expected" / "resumed_losses.jsonl")
    assert read_losses(tmp_path / "run" / "losses.jsonl") == pytest.approx(expected, rel=1e-3)
