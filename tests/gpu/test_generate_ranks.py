"""`h3 generate` with sequence parallelism on two GPUs."""

import os

import pytest
import torch
from safetensors.numpy import load_file

from tests.support.checkpoints import make_environment
from tests.support.measures import compute_relative_error
from tests.support.torchrun import run_torchrun


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("precision", "max_error"), [("fp32", 1e-4), ("int8", 0.03)])
def test_two_gpus_match_one(tmp_path, precision, max_error):
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    environment = make_environment(H3_QUANT=precision, CUDA_VISIBLE_DEVICES=devices)
    for world_size in (1, 2):
        argv = ["generate", "Snow.", "--canvas=64x32", "--duration=2", "--steps=2", "--seed=1"]
        argv += ["-o", f"{world_size}.mp4", "--save-latents", f"{world_size}.latents"]
        result = run_torchrun("-m", "h3_studio", *argv, env=environment, cwd=tmp_path, world_size=world_size, gpus=True)
        assert result.returncode == 0, result.stderr[-5000:]
    expected, actual = (load_file(tmp_path / f"{world_size}.latents")["video"] for world_size in (1, 2))
    assert compute_relative_error(actual, expected) < max_error
