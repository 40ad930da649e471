"""Tuning, on the CPU: the backend carries a launch configuration but runs the reference kernels."""

from dataclasses import asdict, dataclass, replace

import pytest
import torch

import h3_core
from h3_engine.compilation import autotune
from h3_engine.compilation.stack_specs import make_stack_specs
from h3_engine.kernels.backend import KernelBackend
from h3_engine.kernels.configs import GPU_ARCHS, KernelConfig
from h3_engine.model.registry import create_empty_component
from h3_engine.pipeline.task_context import TaskContext
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_test_configs
from tests.support.checkpoints import make_settings
from tests.support.generation import CLIP_REQUEST

ARCH = GPU_ARCHS[90]
FASTEST = KernelConfig(ARCH.gemm_configs[2], ARCH.attention_configs[1])


@dataclass(frozen=True)
class ConfiguredBackend(KernelBackend):
    config: KernelConfig = ARCH.default_config


@pytest.fixture(autouse=True)
def mock_gpu(monkeypatch):
    def get_mock_seconds(calls, device, min_seconds):
        for config, call in calls.items():
            assert call.func.qkv.backend.config == config
            call()
        return {config: 2 - (config.gemm == FASTEST.gemm) - (config.attention == FASTEST.attention) for config in calls}

    monkeypatch.setattr(autotune, "get_gpu_arch", lambda device: ARCH)
    monkeypatch.setattr(autotune, "benchmark_interleaved", get_mock_seconds)


def make_stacks(precision):
    configs, names = get_test_configs(), ("transformer", "vae", "text_encoder")
    components = {name: create_empty_component(name, configs[name], precision, ConfiguredBackend()) for name in names}
    return make_stack_specs(components, precision, False)


def prepare_stack(stack_index, precision):
    return autotune.prepare_block(make_stacks(precision)[stack_index], torch.device("cpu"))


@pytest.mark.parametrize("stack_index", [0, 3])
def test_transformer_tunes_gemm_and_attention(stack_index):
    block, notes = prepare_stack(stack_index, Precision.INT8)
    assert block.backend.config == block.fc2.backend.config == FASTEST
    assert notes == asdict(FASTEST)


@pytest.mark.parametrize(
    ("stack_index", "precision", "expected"),
    [
        (0, Precision.FP8, replace(ARCH.default_config, attention=FASTEST.attention)),
        (1, Precision.INT8, replace(ARCH.default_config, gemm=FASTEST.gemm)),
        (2, Precision.INT8, ARCH.default_config),
    ],
)
def test_only_launched_kernels_are_tuned(stack_index, precision, expected):
    block, _ = prepare_stack(stack_index, precision)
    assert block.qkv.backend.config == expected


def test_unquantized_block_is_not_tuned():
    block, notes = prepare_stack(0, Precision.BF16)
    assert block.backend.config == ARCH.default_config
    assert notes == {}


def test_uncompiled_config_is_tuned_once_and_cached(tmp_path, monkeypatch):
    tuned_lengths, find_fastest_config = [], autotune.find_fastest_config

    def record_tuning(block, inputs, arch):
        tuned_lengths.append(len(inputs[0]))
        return find_fastest_config(block, inputs, arch)

    monkeypatch.setattr(autotune, "find_fastest_config", record_tuning)
    monkeypatch.setattr(autotune, "_UNCOMPILED_TUNING_LENGTH", 20)
    stack = make_stacks(Precision.INT8)[0]

    def count_tunings(gpu_name, cache_directory=tmp_path):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu_name)
        assert autotune.get_tuned_config(stack, torch.device("cpu"), cache_directory) == FASTEST
        return len(tuned_lengths)

    assert [count_tunings("H100"), count_tunings("H100")] == [1, 1]
    (path,) = tmp_path.glob("kernel-configs/*.json")
    path.write_text("{")
    assert [count_tunings("H100"), count_tunings("H100"), count_tunings("H200")] == [2, 2, 3]
    assert count_tunings("H100", cache_directory=path) == 4  # a file cannot hold the cache


def test_first_task_applies_tuned_config_to_every_component(monkeypatch):
    calls = []
    monkeypatch.setattr(h3_core, "select_backend", lambda *_, **__: ConfiguredBackend())
    monkeypatch.setattr(h3_core, "get_tuned_config", lambda *call: calls.append(call) or FASTEST)
    model = h3_core.load(make_settings(quant="int8"), compiled=False)
    (task,) = model.plan(CLIP_REQUEST).tasks
    model = replace(model, checkpoint=replace(model.checkpoint, kind="custom"))  # the miniature is not tuned
    for _ in range(2):
        next(model.run_task(task, TaskContext()))
    modules = [module for component in model.engine.weights.components.values() for module in component.modules()]
    assert {module.backend.config for module in modules if hasattr(module, "backend")} == {FASTEST}
    assert len(calls) == 1
