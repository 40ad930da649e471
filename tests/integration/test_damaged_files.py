"""Damaged stores and caches are repaired or refused, and intact ones work when they are read-only."""

import json
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

import h3_core
from h3_engine.errors import CheckpointError, InputError
from h3_engine.planning.latents_file import read_latents
from h3_engine.weights import verification
from h3_engine.weights.miniature import get_miniature_path
from h3_studio.cli import main
from tests.support.checkpoints import make_settings
from tests.support.disk import make_read_only, zero_second_half
from tests.support.generation import CLIP_REQUEST
from tests.support.stores import open_and_convert

BLOCK = "transformer/block-01.safetensors"
GENERATE = ["generate", "A fox.", "-o", "a.mp4", "--canvas=32x32", "--duration=2", "--steps=1"]


def read_tensor_data(path):
    content = path.read_bytes()
    return content[8 + int.from_bytes(content[:8], "little") :]


@pytest.mark.slow
def test_damaged_block_is_converted_again_or_refused(local_source_settings, tmp_path):
    store, lines = open_and_convert(local_source_settings), []
    expected = read_tensor_data(store / BLOCK)
    with patch.object(verification, "is_damaged", side_effect=AssertionError("an unchanged file was read")):
        open_and_convert(local_source_settings)

    zero_second_half(store / BLOCK)
    message = f"{BLOCK} of the store .* is damaged"
    with pytest.raises(CheckpointError, match=message):
        open_and_convert(make_settings(tmp_path / "other", model_repo=store))
    with make_read_only(tmp_path / "cache"), pytest.raises(CheckpointError, match=f"{message}.*Read-only"):
        open_and_convert(local_source_settings)
    assert read_tensor_data(open_and_convert(local_source_settings, lines.append) / BLOCK) == expected
    assert lines[0].startswith(f"{BLOCK} does not match its checksum")


@pytest.mark.slow
def test_read_only_cache_generates_and_doctor_finds_silent_damage(working_directory, tmp_path, capsys):
    os.environ["H3_CACHE"] = str(cache := tmp_path / "cache")
    assert main(["doctor"]) == 0
    assert "not stored yet" in capsys.readouterr().out
    assert main(["convert"]) == 0
    store = Path(capsys.readouterr().out.strip())
    Path("film.json").write_text(json.dumps({"shots": [{"prompt": "A fox."}]}))
    with make_read_only(cache):
        assert main([*GENERATE, "--storyboard", "film.json"]) == 0
        assert main(["doctor", "--verify"]) == 0
    stdout = capsys.readouterr().out
    assert all(f"{label}: " in stdout for label in ("GPU", "Kernels", "Memory", "Disk", "Model", "Verified"))
    assert "not stored yet" not in stdout

    zero_second_half(store / BLOCK, keep_mtime=True)
    zero_second_half(config_path := get_miniature_path(cache) / "vae/config.json", keep_mtime=True)
    assert main(["doctor", "--verify"]) == 1
    assert capsys.readouterr().out.endswith(f"Damaged: {store / BLOCK}\n")
    assert json.loads(config_path.read_text())["latents_mean"]
    assert main(["convert"]) == 0
    assert not verification.is_damaged(store / BLOCK)


@pytest.mark.slow
def test_doctor_lists_clips_that_fit(working_directory, tmp_path, capsys):
    os.environ.update(H3_CACHE=str(tmp_path / "cache"), H3_MODEL_REPO="random", H3_QUANT="int8")
    with patch("psutil.virtual_memory") as get_memory:
        get_memory.return_value.total = get_memory.return_value.available = 10**12
        assert main(["doctor"]) == 0
        assert "960x544: 5 s fits, 10 s fits, 15 s fits\n" in capsys.readouterr().out
        get_memory.return_value.available = 10**9
        assert main(["doctor"]) == 0
        assert "960x544: 5 s does not fit" in capsys.readouterr().out


def test_damaged_latents_are_refused(model, tmp_path):
    model.generate(replace(CLIP_REQUEST, canvas="32x32", steps=1), tmp_path / "a.mp4", path := tmp_path / "a.latents")
    read_latents(path, model.checkpoint)
    zero_second_half(path)
    with pytest.raises(InputError, match=r"a\.latents is damaged"):
        model.plan(h3_core.Request("It runs.", extend=path))
