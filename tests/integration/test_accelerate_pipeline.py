"""`h3_core.accelerate_pipeline` against diffusers' unchanged pipeline."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.hooks import apply_group_offloading
from diffusers.modular_pipelines.components_manager import custom_offload_with_hook
from peft import LoraConfig

import h3_aoti
import h3_core
from benchmarks.baseline import make_task_forward
from h3_engine.errors import InputError
from tests.support.checkpoints import get_miniature_directory, load_reference_pipeline, make_settings
from tests.support.generation import CLIP_REQUEST, run_reference_pipeline
from tests.support.measures import compute_relative_error

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
LORA_LAYERS = ["to_q", "to_out.0", "ff.net.2", "adaln_proj.linear", "proj_in", "linear_2"]


@pytest.fixture(scope="module")
def accelerated_pipeline():
    return h3_core.accelerate_pipeline(load_reference_pipeline(), make_settings())


@pytest.fixture
def transformer():
    return MiniMaxH3Transformer3DModel.from_pretrained(get_miniature_directory() / "transformer")


@pytest.fixture
def run_forward(model, transformer):
    forward = make_task_forward(transformer, model.plan(CLIP_REQUEST).tasks[0])
    return torch.no_grad()(lambda: torch.cat([output.flatten() for output in forward().to_tuple()]))


def accelerate_transformer(transformer, **fields):
    h3_core.accelerate_pipeline(SimpleNamespace(transformer=transformer), make_settings(**fields))


def add_lora(transformer, name, **options):
    torch.manual_seed(len(name))
    transformer.add_adapter(LoraConfig(r=4, target_modules=LORA_LAYERS, init_lora_weights=False, **options), name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "fields"),
    [("t2va", {}), ("fl2va", {"first_frame": IMAGE}), ("ref2va", {"references": (IMAGE, np.sin(np.arange(70_000)))})],
)
def test_latents_equal_the_stock_pipelines(model, reference_pipeline, accelerated_pipeline, mode, fields):
    plan = model.plan(replace(CLIP_REQUEST, steps=2, **fields))
    assert plan.mode == mode
    assert not hasattr(getattr(accelerated_pipeline, plan.transformer), "transformer_blocks")
    actual, expected = (run_reference_pipeline(each, plan) for each in (accelerated_pipeline, reference_pipeline))
    for name in ("latents", "audio_latents"):
        assert compute_relative_error(actual[name], expected[name]) < 1e-4


def test_active_loras_are_kept_at_their_scales(transformer, run_forward):
    base = run_forward()
    for name in ("a", "bb", "inactive"):
        add_lora(transformer, name)
    transformer.set_adapters(["a", "bb"], [0.5, -1.5])
    expected = run_forward()
    accelerate_transformer(transformer)
    assert compute_relative_error(run_forward(), expected) < 1e-4 < 0.05 < compute_relative_error(base, expected)
    with pytest.raises(InputError, match="set_adapters before"):
        transformer(*[torch.zeros(1)] * 10, attention_kwargs={"scale": 0.5})


def test_it_loads_the_package_that_h3_compile_builds(model, transformer, monkeypatch):
    calls = []
    monkeypatch.setattr(h3_aoti, "maybe_load", lambda stacks, *location: calls.append((stacks[0], location)))
    accelerate_transformer(transformer)
    model.use_package()
    (actual, location), (expected, expected_location) = calls
    assert (actual.name, actual.signature, location) == (expected.name, expected.signature, expected_location)
    assert actual.blocks == list(transformer.model.blocks)


def test_precision_follows_the_settings_under_cpu_offloading(transformer, run_forward):
    expected = run_forward()
    custom_offload_with_hook("transformer", transformer, "cpu")
    accelerate_transformer(transformer, quant="int8")
    assert transformer.to("cpu").model.blocks[0].qkv.weight.dtype == torch.int8
    assert 1e-4 < compute_relative_error(run_forward(), expected) < 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: add_lora(model, "a", use_dora=True), "not a plain LoRA"),
        (lambda model: model.fuse_qkv_projections(), "fused"),
        (lambda model: apply_group_offloading(model, "cpu", num_blocks_per_group=1), "hook"),
        (lambda model: model.set_attn_processor(SimpleNamespace()), "attention processor"),
        (lambda model: model.proj_in.to(torch.float8_e4m3fn), "quantized"),
    ],
)
def test_unsupported_model_is_refused_unchanged(transformer, change, message):
    change(transformer)
    with pytest.raises(InputError, match=message):
        accelerate_transformer(transformer)
    assert type(transformer) is MiniMaxH3Transformer3DModel
    assert transformer.transformer_blocks[0].ff.net[0].proj.weight is not None


def test_later_changes_are_refused(accelerated_pipeline):
    lora = {f"transformer.proj_in.lora_{name}.weight": torch.ones(4, 4) for name in "AB"}
    for call, message in (
        (lambda: accelerated_pipeline.load_lora_weights(lora), "not supported after accelerate_pipeline"),
        (lambda: accelerated_pipeline.transformer.to(torch.float16), "H3_QUANT"),
        (lambda: h3_core.accelerate_pipeline(accelerated_pipeline, make_settings()), "AcceleratedTransformer"),
        (lambda: h3_core.accelerate_pipeline("MiniMaxAI/MiniMax-H3", make_settings()), "pipe is"),
    ):
        with pytest.raises(InputError, match=message):
            call()
