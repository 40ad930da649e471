"""python -m h3_miniature train, with up to three steps per stage."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import h3_core
from h3_engine.weights.configs import read_processor
from h3_engine.weights.miniature import TRAINED_DIRECTORY
from h3_miniature import prompts, scenes
from h3_miniature.__main__ import main
from tests.support.miniature import get_audio_vae, sample_scenes

pytestmark = pytest.mark.slow
SCALE = "0.0001"


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("miniature") / "trained"
    assert main(["train", "-o", str(directory), "--share", SCALE, "--eager"]) == 0
    return directory


@pytest.fixture(scope="module")
def waveform():
    return torch.tensor(scenes.render_audio(sample_scenes()[0], scenes.LOOP_FRAMES))[:1, None]


def test_result_generates_a_clip(trained_directory, tmp_path):
    cache = trained_directory / "training" / "cache"
    model = h3_core.load(h3_core.Settings(str(trained_directory), "fp32", "cpu", cache))
    request = h3_core.Request("A red ball.", canvas="96x64", duration=2, steps=1)
    assert "not MiniMax-H3" in model.generate(request, tmp_path / "clip.mp4").warnings[0]


@pytest.mark.parametrize("name", ["turbo", "stream"])
def test_lora_weights_are_nonzero(trained_directory, name):
    tensors = load_file(trained_directory / f"{name}.safetensors")
    assert tensors
    assert all(tensor.any() for tensor in tensors.values())


def test_result_is_under_15_mb(trained_directory):
    assert sum(path.stat().st_size for path in trained_directory.rglob("*") if "training" not in path.parts) < 15e6


def test_copy_of_a_finished_run_is_not_retrained(trained_directory, tmp_path):
    copy = shutil.copytree(trained_directory, tmp_path / "copy", copy_function=shutil.copyfile)
    assert main(["train", "-o", str(copy), "--share", SCALE]) == 0
    assert (copy / "stream.safetensors").read_bytes() == (trained_directory / "stream.safetensors").read_bytes()


@pytest.mark.parametrize(
    "arguments",
    [
        ("train", "-o", "{unrelated}"),
        ("train", "-o", "{trained}"),  # with another --share
        ("train", "-o", "{unrelated}/new", "--share", "nan"),
        ("score", "{trained}", "--only", "unknown"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, trained_directory, tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    assert main([argument.format(unrelated=tmp_path, trained=trained_directory) for argument in arguments]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@torch.no_grad()
def test_packaged_audio_vae_reconstructs_the_tone(waveform):
    assert (get_audio_vae()(waveform).sample - waveform).square().sum() < 0.1 * waveform.square().sum()


@torch.no_grad()
def test_audio_vae_uses_one_channel_and_preserves_silence(trained_directory, waveform):
    for vae in map(get_audio_vae, (TRAINED_DIRECTORY, trained_directory)):
        latents = vae.encode(waveform).latent_dist.mode()
        assert latents[:, 0].any()
        assert not latents[:, 1:].any()
        assert vae(waveform * 0).sample.abs().max() < 1e-4


def test_each_keyword_is_one_token(trained_directory):
    tokenizer = read_processor(trained_directory).tokenizer
    assert [tokenizer.decode(tokenizer.encode(word)[:1]) for word in prompts.KEYWORDS] == list(prompts.KEYWORDS)
