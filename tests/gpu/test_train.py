import os
from pathlib import Path

import pytest
import torch

from h3_train.config import DISTILLATION_OBJECTIVES, OBJECTIVES
from tests.support.miniature import check_resumed_stage
from tests.support.training import (
    check_bf16_attention_gradients,
    check_bf16_gradients,
    check_offloaded_gradients,
    have_equal_weights,
)


@pytest.fixture(scope="module")
def device():
    """Initialize CUDA before `train_dataset` hides the GPU from the environment."""
    torch.cuda.init()
    return torch.device("cuda")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_command_encodes_trains_samples_and_resumes(device, run_train, objective):
    os.environ["H3_QUANT"] = "int8"  # the default on a GPU
    values = {"objective": objective, "canvas": "64x32", "sample_prompts": None}
    values |= {"critic_steps": 1} if objective in DISTILLATION_OBJECTIVES else {}
    assert "at int8 on cuda" in run_train(**values)
    assert "Resuming from step 2." in run_train(**values, steps=3)
    assert len(list(Path("run/samples").iterdir())) == 3
    assert not have_equal_weights("run/lora.safetensors", "run/lora-000002.safetensors")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_bf16_gradients_match_fp32(device, objective):
    check_bf16_gradients(objective, device)


@pytest.mark.parametrize("objective", ["flow", "diffusion-forcing"])
def test_bf16_attention_gradients_match_fp32(device, objective):
    check_bf16_attention_gradients(objective, device)


def test_kernels_match_autograd(device):
    pytest.importorskip("triton")
    from tests.support.training_kernel_checks import check_kernels

    check_kernels(device, torch.bfloat16, width=5376, num_heads=56, tolerance=0.01)


def test_offloading_gives_the_same_gradients(device):
    check_offloaded_gradients(device)


def test_resumed_miniature_stage_gives_the_same_weights(device, tmp_path, monkeypatch):
    check_resumed_stage(device, tmp_path, monkeypatch)
