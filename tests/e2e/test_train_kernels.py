"""Training's Triton kernels without a GPU: run in the interpreter, and compiled at the released sizes."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from tests.support.cache import REPO_ROOT
from tests.support.offline_triton import compile_without_launching
from tests.support.training_kernel_checks import iter_kernel_results


def test_interpreted_kernels_match_autograd():
    process = subprocess.run(
        [sys.executable, "-m", "tests.support.training_kernel_checks"],
        cwd=REPO_ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]


def test_kernels_compile_at_the_released_sizes():
    with compile_without_launching(90, get_key=lambda *_: object()) as kernels:
        list(iter_kernel_results("cpu", torch.bfloat16, width=5376, num_heads=56))
    assert len(kernels) == 5
    assert all(kernel.asm["cubin"] for kernel in kernels)
