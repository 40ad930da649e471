"""The Triton kernels without a GPU: run in the interpreter, compiled for each architecture, and exported."""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import groupby

import pytest
import torch
from packaging.version import Version

pytest.importorskip("triton")

import triton
from triton.runtime import JITFunction

import h3_engine.kernels.triton
from h3_engine.compilation.example_inputs import copy_with_empty_weights
from h3_engine.kernels.configs import GPU_ARCHS, KernelConfig
from h3_engine.kernels.triton.backend import TritonBackend
from h3_engine.kernels.triton.wgmma_schedule import reschedule_kernel
from h3_engine.model.block import Block
from h3_engine.model.registry import copy_with_backend
from tests.support.cache import REPO_ROOT
from tests.support.kernel_checks import SUCCESS_MESSAGE
from tests.support.offline_triton import compile_without_launching

CPU = torch.device("cpu")
SAME_CODE_AS_SM86 = (80, 89)  # these compile only the default configuration of the kernels below
CONFIGURED_KERNELS = {"_h3_gemm_kernel", "_lora_down_kernel", "_h3_attend_kernel", "_h3_attend_cached_kernel"}


def find_kernel_names():
    """Entry points are named `*_kernel`; other JIT functions are device functions."""
    package = h3_engine.kernels.triton
    return {
        name
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for name, member in vars(importlib.import_module(module.name)).items()
        if isinstance(member, JITFunction) and name.endswith("_kernel")
    }


@pytest.fixture(scope="module", params=GPU_ARCHS)
def capability(request):
    return request.param


def get_launch_key(capability, name, args, kwargs):
    """Identify a launch by what sets its shared memory. On Hopper, each epilogue counts too."""
    if capability in SAME_CODE_AS_SM86:
        return name if name in CONFIGURED_KERNELS else None
    prefixes = ("num_warps", "num_stages", "BLOCK_", *(("HAS_", "NUM_HALVES") if capability == 90 else ()))
    options = tuple(item for item in kwargs.items() if item[0].startswith(prefixes))
    return name, options, sum(argument is None for argument in args)


@pytest.fixture(scope="module")
def compiled_kernels(released_size_stacks, capability):
    """Every kernel that the four stacks launch; for transformer blocks, with every candidate configuration."""
    gemms, attentions = GPU_ARCHS[capability].gemm_configs, GPU_ARCHS[capability].attention_configs
    with compile_without_launching(capability, partial(get_launch_key, capability)) as kernels:
        for stack in released_size_stacks:
            block = copy_with_empty_weights(stack.blocks[0], CPU)
            for index in range(max(len(gemms), len(attentions)) if isinstance(block, Block) else 1):
                config = KernelConfig(gemms[index % len(gemms)], attentions[index % len(attentions)])
                copy_with_backend(block, TritonBackend(config=config))(*stack.inputs(2, 1, CPU))
    return kernels


def test_interpreted_kernels_match_reference():
    process = subprocess.run(
        [sys.executable, "-m", "tests.support.kernel_checks"],
        cwd=REPO_ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert process.stdout.endswith(SUCCESS_MESSAGE), process.stderr[-3000:]


def test_sm80_and_sm89_have_the_candidates_of_sm86():
    for capability in SAME_CODE_AS_SM86:
        arch = GPU_ARCHS[capability]
        assert arch.shared_memory_bytes >= GPU_ARCHS[86].shared_memory_bytes
        assert replace(arch, shared_memory_bytes=GPU_ARCHS[86].shared_memory_bytes) == GPU_ARCHS[86]


def test_every_kernel_compiles(compiled_kernels, capability):
    expected_names = CONFIGURED_KERNELS if capability in SAME_CODE_AS_SM86 else find_kernel_names()
    assert {kernel.name for kernel in compiled_kernels} >= expected_names
    assert all(f"sm_{capability}" in kernel.asm["ptx"] for kernel in compiled_kernels)
    assert all(kernel.asm["cubin"] for kernel in compiled_kernels)


def test_kernels_fit_shared_memory(compiled_kernels, capability):
    limit = GPU_ARCHS[capability].shared_memory_bytes
    assert {(k.name, k.metadata.shared) for k in compiled_kernels if k.metadata.shared > limit} == set()


def test_descriptors_are_at_most_128_bytes_wide(compiled_kernels, capability):
    """Triton splits a wider descriptor, but AOTInductor passes it to the driver, which rejects it at the first call."""
    signatures = str([kernel.src.signature for kernel in compiled_kernels])
    widths = map(int, re.findall(r"tensordesc<i8\[[\d, ]*?(\d+)\]", signatures))
    assert max(widths, default=None) == (128 if capability >= 90 else None)  # earlier GPUs have no TMA


@pytest.mark.parametrize("name", ["_h3_attend_kernel", "_h3_attend_cached_kernel"])
def test_attention_keeps_each_query_in_one_warp(compiled_kernels, capability, name):
    """With the keys divided among the warps, the softmax goes through shared memory."""
    for kernel in compiled_kernels:
        if kernel.name == name:
            if (
                capability == 100
                and "tcgen05.mma" not in kernel.asm["ptx"]
                and Version(triton.__version__) < Version("3.9")
            ):
                pytest.xfail("this Triton multiplies int8 with mma.sync on sm100, whose tiles are for tcgen05")
            loop = kernel.asm["ttgir"].partition("scf.for")[2].rpartition("scf.yield")[0]
            layouts = dict(re.findall(r"(#mma\d*) = .*?warpsPerCTA = (\[.*?\])", kernel.asm["ttgir"]))
            assert not re.search(r"convert_layout.*tensor<64x128xf32", loop), kernel.name
            assert "[1, 4]" not in {layouts[name] for name in re.findall(r"#mma\d*", loop)}, kernel.name


def list_loop_steps(kernel):
    """Return the barriers, loads, matmuls and waits of the kernel's first int8 `wgmma` loop, without repetitions."""
    loops = re.finditer(r"^(\$L__BB\w+):(?=(.*?)bra(?:\.uni)?\s+\1;)", kernel.asm["ptx"], re.MULTILINE | re.DOTALL)
    body = min((loop[2] for loop in loops if ".s32.s8.s8" in loop[2]), key=len)
    steps = re.findall(r"bar(?:rier)?\.sync|cp\.async\.bulk|wgmma\.mma_async|wgmma\.wait_group\S* \d", body)
    return [step for step, _ in groupby(steps)]


def test_hopper_loops_use_their_spare_buffer(compiled_kernels, capability):
    """A load must follow a barrier that comes after the wait for the last matmul on its buffer."""
    barrier, load, matmul, wait = "bar.sync", "cp.async.bulk", "wgmma.mma_async", "wgmma.wait_group.sync.aligned"
    for kernel in compiled_kernels:
        if capability != 90:
            assert reschedule_kernel(kernel.asm["ttgir"]) == kernel.asm["ttgir"]
        elif kernel.name == "_h3_gemm_kernel":
            steps = list_loop_steps(kernel)
            assert steps[steps.index(matmul) :][:4] == [matmul, f"{wait} 1", barrier, load]
        elif kernel.name in ("_h3_attend_kernel", "_h3_attend_cached_kernel"):
            steps = list_loop_steps(kernel)
            assert steps[:2] == [barrier, load]
            assert [step for step in steps[steps.index(matmul) :] if step != barrier] == [matmul, f"{wait} 0"] * 2


@pytest.mark.parametrize("stack_index", [0, 3], ids=["clip", "stream"])
@torch.no_grad()
def test_strict_export_traces_triton_backend(released_size_stacks, stack_index, monkeypatch):
    for name in ("has_triton", "has_triton_tensor_descriptor_host_tma"):  # False without a GPU
        monkeypatch.setattr(f"torch.utils._triton.{name}", lambda **_: True)
    stack = released_size_stacks[stack_index]
    block, inputs = copy_with_empty_weights(stack.blocks[0], CPU), tuple(stack.inputs(130, 2, CPU))
    graph = torch.export.export(block, inputs, strict=True).graph
    # Four launches for each of the four linears, and eight for attention; a clip has 15 more for regrouping.
    num_launches = sum("triton_kernel_wrapper" in str(node.target) for node in graph.nodes)
    assert num_launches == (39 if stack_index == 0 else 24)
