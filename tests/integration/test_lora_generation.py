"""Requests with LoRAs on the miniature, against diffusers with the same LoRAs merged into its weights."""

import pickle
import shutil
from dataclasses import replace

import pytest
import torch

import h3_core
from benchmarks.adapters import switch_seconds, write_random_adapter
from benchmarks.synthetic_media import write_noise_image
from h3_core import GenerationError, InputError, Latents, Lora, Progress, Request
from h3_engine.offload.manager import OffloadManager
from h3_engine.pipeline.approximations import list_approximations
from h3_engine.weights.conversion.converter import convert_checkpoint
from h3_engine.weights.load import Weights
from h3_engine.weights.lora_folds import read_fold_requests
from tests.support.checkpoints import make_settings
from tests.support.generation import (
    compute_latents_error,
    generate_latents,
    get_first_latents,
    have_equal_latents,
    run_reference_pipeline,
)
from tests.support.lora_files import (
    merge_pairs,
    sample_pairs,
    save_lora,
    to_native_names,
    to_state_dict,
    write_layouts,
    write_plain_lora,
)

REQUEST = Request("A red ball.", canvas="64x32", duration=2, steps=2, seed=7)


@pytest.fixture
def generate_merged(reference_pipeline, model):
    """A function that returns diffusers' latents for a request, with each (pairs, strength) merged in."""

    def generate(request, *adapters):
        plan = model.plan(request)
        transformer = getattr(reference_pipeline, plan.transformer)
        original = {name: tensor.clone() for name, tensor in transformer.state_dict().items()}
        for pairs, strength in adapters:
            merge_pairs(transformer, pairs, strength)
        result = run_reference_pipeline(reference_pipeline, plan)
        transformer.load_state_dict(original)
        return Latents(result["latents"].numpy(), result["audio_latents"].numpy())

    return generate


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return Lora(write_plain_lora(tmp_path_factory.mktemp("loras") / "style.safetensors", sample_pairs()))


@pytest.fixture(scope="module")
def base_latents(model):
    return generate_with_loras(model)


@pytest.fixture
def time_lora_path(tmp_path):
    state_dict = to_state_dict(to_native_names(sample_pairs(time=True)), "base_model.model.dit.")
    return save_lora(tmp_path / "time.safetensors", state_dict)


def plan_with_loras(model, *loras):
    return model.plan(replace(REQUEST, loras=loras))


def generate_with_loras(model, *loras, request=REQUEST):
    return generate_latents(model, replace(request, loras=loras))


@pytest.mark.slow
def test_every_file_layout_matches_merged_weights(model, generate_merged, base_latents, tmp_path):
    pairs = sample_pairs(adaln_rank=2)
    expected = generate_merged(REQUEST, (pairs, 1.0))
    assert compute_latents_error(base_latents, expected) > 0.05
    errors = {
        name: compute_latents_error(generate_with_loras(model, Lora(path)), expected)
        for name, path in write_layouts(tmp_path, pairs).items()
    }
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.slow
def test_loras_sum_at_their_strengths_on_ref2va(model, generate_merged, tmp_path):
    request = replace(REQUEST, references=(write_noise_image(tmp_path / "reference.png", 64, 64),))
    adapters = [
        (sample_pairs(1, rank=70, shared_qkv=False), 0.5),
        (sample_pairs(2, rank=3, only="transformer_blocks.1.attn.to_v", shared_qkv=False), -2.0),
        (sample_pairs(3, rank=1), 1.25),
    ]
    loras = [
        Lora(write_plain_lora(tmp_path / f"{index}.safetensors", pairs), strength)
        for index, (pairs, strength) in enumerate(adapters)
    ]
    actual = generate_with_loras(model, *loras, request=request)
    assert compute_latents_error(actual, generate_merged(request, *adapters)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "bound"), [("bf16", 0.03), ("int8", 0.05), ("fp8", 0.1), ("nvfp4", 0.3)])
def test_lora_at_each_precision(model, tmp_path, precision, bound):
    lora = Lora(write_plain_lora(tmp_path / "style.safetensors", sample_pairs(only="transformer_blocks")), 3.0)
    quantized_model = h3_core.load(make_settings(quant=precision), compiled=False)
    base, actual = generate_with_loras(quantized_model), generate_with_loras(quantized_model, lora)
    expected, engine = generate_with_loras(model, lora), quantized_model.engine
    assert compute_latents_error(actual, expected) < min(bound, compute_latents_error(base, expected) / 2)
    assert have_equal_latents(generate_with_loras(quantized_model), base)
    for loras, is_listed in (((), False), ((lora,), precision == "int8")):
        (task,) = plan_with_loras(quantized_model, *loras).tasks
        assert (
            "int8 LoRA down-projections" in list_approximations(task, engine.precision, engine.backend)
        ) == is_listed


def test_finished_run_leaves_weights_unchanged(model, lora, base_latents):
    assert have_equal_latents(generate_with_loras(model, lora), generate_with_loras(model, lora))
    assert have_equal_latents(generate_with_loras(model), base_latents)


def test_open_lora_run_blocks_others_until_closed(model, lora, base_latents):
    events = model.run(plan_with_loras(model, lora))
    next(event for event in events if event == Progress("sample", 1, 2))
    with pytest.raises(GenerationError, match="Another run is still open"):
        generate_with_loras(model)
    events.close()
    assert have_equal_latents(generate_with_loras(model), base_latents)


def test_failed_run_leaves_weights_unchanged(model, lora, base_latents):
    block = model.engine.weights.components["transformer"].blocks[0]
    with block.register_forward_hook(lambda _, inputs, output: output * torch.nan), pytest.raises(GenerationError):
        generate_with_loras(model, lora)
    assert have_equal_latents(generate_with_loras(model), base_latents)


def test_zero_strength_has_no_effect(model, lora, base_latents):
    assert have_equal_latents(generate_with_loras(model, replace(lora, scale=0)), base_latents)


def test_pickled_plan_excludes_lora_tensors(model, tmp_path):
    path = write_plain_lora(tmp_path / "style.safetensors", sample_pairs(rank=64))
    pickled = pickle.dumps(plan_with_loras(model, Lora(path)))
    assert len(pickled) < 20_000 < path.stat().st_size / 50
    assert have_equal_latents(
        get_first_latents(model.run(pickle.loads(pickled))), generate_with_loras(model, Lora(path))
    )


def test_changed_lora_file_is_detected(model, tmp_path):
    path = write_plain_lora(tmp_path / "style.safetensors", sample_pairs(rank=64))
    plan = plan_with_loras(model, Lora(path))
    original = get_first_latents(model.run(plan))
    write_plain_lora(path, sample_pairs(1, rank=64))
    assert not have_equal_latents(generate_with_loras(model, Lora(path)), original)
    with pytest.raises(GenerationError, match=r"style\.safetensors was changed"):
        list(model.run(plan))


def test_report_lists_targets_and_scales(model, tmp_path):
    pairs = to_native_names(sample_pairs(adaln_rank=2), "diagonal")
    path = save_lora(
        tmp_path / "style.safetensors", to_state_dict(pairs, alpha=lambda rank: rank / 4, alpha_tensors=True)
    )
    (entry,) = model.generate(replace(REQUEST, loras=(Lora(path, 2),)), tmp_path / "clip.mp4").loras

    assert (entry["name"], entry["strength"], entry["preset"]) == ("style.safetensors", 2, None)
    assert entry["layout"] == "native names, fused QKV, SwiGLU gate first"
    assert [tuple(group.values()) for group in entry["bound"]] == [
        ("adaln", 6, 2, 0.5),
        ("blocks", 30, 4, 0.5),  # not rank 12: the block-diagonal QKV is split again
        ("embedders", 3, 4, 0.5),
        ("heads", 2, 4, 0.5),
        ("refiner", 6, 4, 0.5),
    ]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_packed_loras_are_cached_with_predicted_size(lora, tmp_path, precision):
    model = h3_core.load(make_settings(quant=precision), compiled=False)
    other_path = write_random_adapter(tmp_path / "rank65.safetensors", model.checkpoint.configs["transformer"], 65)
    plan, manager = plan_with_loras(model, lora, Lora(other_path)), model.engine.lora_manager
    lora_set = plan.sampling.loras
    with manager.activate("transformer", lora_set) as state:
        outer_factors = manager._packed.outer_factors
    with manager.activate("transformer", pickle.loads(pickle.dumps(lora_set))) as cached_state:
        assert cached_state is state

    factors = [
        *state.block_weights.values(),
        *(pair for update in state.adaln for pair in update.factors.values()),
        *outer_factors.values(),
    ]
    assert lora_set.resident_bytes == sum(tensor.untyped_storage().nbytes() for pair in factors for tensor in pair[:2])
    activation_bytes = plan.seq_len * lora_set.bytes_per_token
    assert manager.get_required_bytes(lora_set, plan.seq_len, 10**9) == 10**9 + activation_bytes
    next(model.run(plan))
    assert manager.get_required_bytes(lora_set, 0) == 0
    next(model.run(plan_with_loras(model)))  # frees them before its first stage
    assert manager.get_required_bytes(lora_set, 0) == lora_set.resident_bytes + lora_set.packing_bytes
    assert manager.get_required_bytes(lora_set, plan.seq_len, 10**9) == (
        10**9 + activation_bytes + lora_set.resident_bytes  # the packing's scratch memory is free again by then
    )


def test_time_embedder_lora_requires_fold(model, time_lora_path):
    with pytest.raises(InputError, match=r"h3 convert --fold-for time\.safetensors"):
        plan_with_loras(model, Lora(time_lora_path))


def test_fold_for_other_lora_is_rejected(model, lora):
    with pytest.raises(InputError, match="needs no fold"):
        read_fold_requests(lora.source, model.checkpoint, model.settings)


@pytest.mark.slow
def test_time_embedder_lora_with_fold(generate_merged, lora, base_latents, time_lora_path, tmp_path):
    settings = make_settings(tmp_path / "cache")
    loaded_before_fold = h3_core.load(settings, compiled=False)
    checkpoint = loaded_before_fold.checkpoint
    store = convert_checkpoint(checkpoint, settings, folds=read_fold_requests(time_lora_path, checkpoint, settings))
    loaded_from_store = h3_core.load(replace(settings, model_repo=str(store)), compiled=False)
    expected = generate_merged(REQUEST, (sample_pairs(time=True), 0.7), (sample_pairs(), 1.0))
    for model in (loaded_before_fold, loaded_from_store):
        assert compute_latents_error(generate_with_loras(model, Lora(time_lora_path, 0.7), lora), expected) < 2e-4
    assert have_equal_latents(generate_with_loras(loaded_before_fold), base_latents)

    with pytest.raises(InputError, match=r"--fold-for fitted .* from 0 to 2"):
        plan_with_loras(loaded_before_fold, Lora(time_lora_path, 2.5))
    copy_path = shutil.copy(time_lora_path, tmp_path / "copy.safetensors")
    with pytest.raises(InputError, match="each change the time embedder"):
        plan_with_loras(loaded_before_fold, Lora(time_lora_path), Lora(copy_path))


def test_total_rank_is_limited(model, tmp_path):
    lora = Lora(write_plain_lora(tmp_path / "rank512.safetensors", sample_pairs(rank=512, only="blocks.0.ff.net.2")))
    plan_with_loras(model, lora, lora)
    with pytest.raises(InputError, match=r"come to 1536 on .* limit of 1024"):
        plan_with_loras(model, lora, lora, lora)


@pytest.mark.parametrize(
    "loras",
    [
        *[(Lora("style.safetensors", scale),) for scale in (float("nan"), float("inf"), True, "1", None, 21)],
        (Lora(None),),
        ("style.safetensors",),
        "style.safetensors",
        (Lora("style.safetensors"),) * 9,
    ],
)
def test_invalid_loras_field_is_rejected(model, loras):
    with pytest.raises(InputError, match=r"scale is|A LoRA is|loras is|at most 8"):
        model.plan(replace(REQUEST, loras=loras))


def test_lora_file_is_copied_by_offload_manager(model, lora):
    """This is the GPU's code path, which the offload manager also takes on the CPU."""
    components = h3_core.load(make_settings(), compiled=False).engine.weights.components
    weights = Weights(components, OffloadManager(components, model.engine.device))
    offloading_model = replace(model, engine=replace(model.engine, weights=weights))
    assert have_equal_latents(generate_with_loras(offloading_model, lora), generate_with_loras(model, lora))
    assert all(seconds > 0 for seconds in switch_seconds(offloading_model, plan_with_loras(model, lora)))
