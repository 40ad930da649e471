"""Patched blocks at run time: a call is either correct or rejected, whatever happens to its weights and inputs."""

import copy
import gc
import subprocess
import sys
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import h3_aoti
from spaces_constant_binding_patch import Package, PackageError, get_block_tensors
from tests.support.cache import REPO_ROOT
from tests.support.toy_blocks import (
    ARCHIVE,
    assert_matches_uncompiled,
    make_quantized_stack,
    make_toy_inputs,
    make_toy_stack,
)

pytestmark = pytest.mark.usefixtures("isolated_inference")


@pytest.fixture
def patch_stack(toy_package):
    """A function that patches a stack (default: the toy stack with other weights) and returns its blocks and state."""

    def patch(stack=None):
        stack = stack or make_toy_stack(seed=1)
        h3_aoti.patch_blocks([stack], toy_package)
        return stack.blocks, h3_aoti.state([stack])

    return patch


@pytest.fixture
def loader_spy(toy_package, monkeypatch):
    spy = Mock(wraps=torch._C._aoti.AOTIModelPackageLoader)
    monkeypatch.setattr(torch._C._aoti, "AOTIModelPackageLoader", spy)
    return spy


def test_package_serves_any_block_and_size(patch_stack):
    blocks, state = patch_stack()

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.sampled_from(blocks), st.integers(2, 4096), st.integers(1, 8))
    def check_call(block, length, num_timesteps):
        assert_matches_uncompiled(block, make_toy_inputs(length, num_timesteps - 1))

    check_call()
    assert state.usage().compiled


def test_tensor_subclasses_are_flattened(patch_stack):
    blocks, state = patch_stack(make_quantized_stack(seed=1))
    for block in blocks:
        assert_matches_uncompiled(block, make_toy_inputs(64))
    assert state.usage() == h3_aoti.Usage(3, ())
    assert "up.parametrizations.weight.original0" in state.manifest["stacks"]["decoder_blocks"]["constants"]


def test_fixed_length_only_for_static_stack(patch_stack):
    _, state = patch_stack()
    assert state.fixed_length("decoder_blocks") == 64
    assert state.fixed_length("transformer_blocks") is None


def test_moved_weights_are_rebound(patch_stack):
    (block, *_), state = patch_stack()
    first_output = block(*make_toy_inputs())
    block.up.weight.data = torch.randn_like(block.up.weight)
    block.down, block.gain, block.unregistered = -block.down, block.gain * 2, block.unregistered + 1
    block.double().float()
    assert_matches_uncompiled(block, make_toy_inputs())
    assert not torch.allclose(block(*make_toy_inputs()), first_output)
    assert state.usage().compiled


def test_weights_are_released_after_call(patch_stack):
    (block, *_), _ = patch_stack()
    block(*make_toy_inputs())
    storage = weakref.ref(block.down.untyped_storage())
    block.down = block.down.clone()
    gc.collect()
    is_freed = storage() is None  # pytest would print the storage if it were in the assertion
    assert is_freed


def test_inference_mode_then_no_grad(patch_stack):
    (block, *_), state = patch_stack()
    with torch.inference_mode():
        block.down = block.down.clone()
        assert_matches_uncompiled(block, make_toy_inputs())
    assert_matches_uncompiled(block, make_toy_inputs())
    assert state.usage() == h3_aoti.Usage(2, ())


WEIGHT_CORRUPTIONS = {
    "no weight for the package's constant down": lambda block: delattr(block, "down"),
    "down is float32": lambda block: setattr(block, "down", block.down.float()),
    r"unregistered is float32 \[1\]": lambda block: setattr(block, "unregistered", torch.ones(1)),
    "down has strides": lambda block: setattr(block, "down", block.down.T.contiguous().T),
    "down is on meta": lambda block: setattr(block, "down", block.down.to("meta")),
    "would ignore the block's weight up.lora": lambda block: setattr(block.up, "lora", nn.Parameter(torch.ones(2))),
}


@pytest.mark.parametrize("message", WEIGHT_CORRUPTIONS)
def test_unbindable_weight_raises_if_required(patch_stack, message, monkeypatch):
    monkeypatch.setenv("H3_AOTI", "1")
    blocks, _ = patch_stack()
    blocks[0](*make_toy_inputs())  # an earlier successful binding must not hide the error
    WEIGHT_CORRUPTIONS[message](blocks[1])
    with pytest.raises(PackageError, match=message):
        blocks[1](*make_toy_inputs())


def test_unbindable_weight_falls_back_for_one_run(patch_stack):
    (block, valid_block, _), state = patch_stack()
    block.down = block.down.float()
    mark = state.mark()
    assert_matches_uncompiled(block, make_toy_inputs())
    assert not state.usage(mark).compiled
    assert "down is float32" in state.usage(mark).reasons[0]
    assert "down is float32" in h3_aoti.status()
    mark = state.mark()
    valid_block(*make_toy_inputs())
    assert state.usage(mark).compiled


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x, modulation, index: (x, modulation, index.int()), "input 2 is int32"),
        (lambda x, modulation, index: (x, modulation, index[:1]), r"input 2 is int64 \[1\]"),
        (lambda x, modulation, index: (x, modulation[:, :1], index), r"input 1 is float32 \[2, 1\]"),
        (lambda x, modulation, index: (x[None], modulation, index), r"input 0 is float32 \[1, 9, 16\]"),
        (lambda x, modulation, index: (x.to("meta"), modulation, index), "the call is on meta"),
    ],
)
def test_invalid_input_never_reaches_native_code(patch_stack, loader_spy, corrupt, message, monkeypatch):
    monkeypatch.setenv("H3_AOTI", "1")
    (block, *_), _ = patch_stack()
    with pytest.raises(PackageError, match=message):
        block(*corrupt(*make_toy_inputs()))
    assert not loader_spy.called


def test_strided_inputs_run_compiled(patch_stack):
    (block, *_), state = patch_stack()
    x, modulation, index = make_toy_inputs(18)
    assert_matches_uncompiled(block, (x.T.contiguous().T[::2], modulation, index[::2]))
    assert state.usage() == h3_aoti.Usage(1, ())


def test_keyword_arguments_run_compiled(patch_stack):
    (block, *_), state = patch_stack()
    x, modulation, index = make_toy_inputs(18)
    assert torch.equal(block(index=index, x=x, modulation=modulation), block(x, modulation, index))
    assert state.usage() == h3_aoti.Usage(2, ())


@pytest.mark.parametrize(("length", "variant", "reason"), [(4097, 0, "rows is 4,097"), (9, 8, "timesteps is 9")])
def test_out_of_range_call_falls_back_if_required(patch_stack, length, variant, reason, monkeypatch):
    monkeypatch.setenv("H3_AOTI", "1")
    (block, *_), state = patch_stack()
    assert_matches_uncompiled(block, make_toy_inputs(length, variant))
    assert reason in state.usage().reasons[0]


def test_autograd_call_falls_back(patch_stack):
    (block, *_), state = patch_stack()
    x, modulation, index = make_toy_inputs()
    with torch.enable_grad():
        assert block(x.requires_grad_(), modulation, index).grad_fn
    assert "gradients" in state.usage().reasons[0]


def test_forward_hooks_run(patch_stack):
    (block, *_), state = patch_stack()
    output = block(*make_toy_inputs())
    block.register_forward_hook(lambda module, arguments, output: -output)
    assert torch.equal(block(*make_toy_inputs()), -output)
    assert state.usage() == h3_aoti.Usage(2, ())


def test_deep_copy_uses_own_weights(patch_stack):
    (block, *_), _ = patch_stack()
    block(*make_toy_inputs())
    clone = copy.deepcopy(block)
    clone.unregistered += 1
    assert_matches_uncompiled(clone, make_toy_inputs())


def test_threads_share_one_loader(patch_stack, loader_spy):
    blocks, state = patch_stack()
    assert not loader_spy.called
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda block: Context().run(assert_matches_uncompiled, block, make_toy_inputs(500)), blocks * 40))
    assert loader_spy.call_count == 1
    assert state.usage().compiled


FORK_SCRIPT = """
import os, signal, sys, torch, h3_aoti
from spaces_constant_binding_patch import _find_extraction_directories
from tests.support.toy_blocks import assert_matches_uncompiled, make_toy_inputs, make_toy_stack

torch.set_num_threads(1)
stack = make_toy_stack(seed=1)
h3_aoti.patch_blocks([stack], sys.argv[1])

def call_and_print_directory():
    inherited = _find_extraction_directories()
    assert_matches_uncompiled(stack.blocks[0], make_toy_inputs())
    (directory,) = _find_extraction_directories() - inherited
    print(directory, flush=True)

call_and_print_directory()
for _ in range(2):
    if os.fork() == 0:
        call_and_print_directory()
        os.kill(os.getpid(), signal.SIGKILL)
    os.wait()
print(all(directory.exists() for directory in _find_extraction_directories()))
"""


def test_fork_removes_killed_workers_directory(toy_package):
    output = subprocess.check_output([sys.executable, "-c", FORK_SCRIPT, toy_package], cwd=REPO_ROOT, text=True)
    parent, first_fork, second_fork, parent_directory_exists = output.split()
    assert len({parent, first_fork, second_fork}) == 3
    assert not Path(first_fork).exists()
    assert parent_directory_exists == "True"


def test_unloadable_library_is_tried_once(toy_package, tmp_path, loader_spy):
    with zipfile.ZipFile(toy_package / ARCHIVE) as source, zipfile.ZipFile(tmp_path / "package.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, b"not a library" if name.endswith(".so") else source.read(name))
    package = Package(tmp_path / "package.pt2")
    package.unused_weights = ["unused"]
    for _ in range(2):
        with pytest.raises(PackageError, match="failed to open"):
            package(get_block_tensors(make_toy_stack().blocks[0]), make_toy_inputs())
    assert loader_spy.call_count == 1
