"""Generating from ComfyUI's single files, against diffusers, or DiffSynth for a pruned transformer."""

import os
import shutil
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers
from safetensors.torch import save

import h3_core
from h3_core import InputError, Latents, Request
from h3_engine.cost.calibration import measure_rates
from h3_engine.planning.presets import get_preset_names, load_presets
from h3_engine.schema.events import TaskFinished
from h3_engine.settings import COMFY_RELEASE, RELEASED, Precision
from h3_engine.weights.single_file.file import RELEASE_FILES
from h3_engine.weights.source import list_metadata_files, open_checkpoint
from h3_studio.cli import main
from h3_studio.cli.diagnostics import describe_model
from tests.support.checkpoints import get_miniature_directory, make_environment, make_settings
from tests.support.generation import (
    compute_latents_error,
    generate_latents,
    have_equal_latents,
    run_reference_pipeline,
    run_request,
)
from tests.support.lora_files import sample_pairs, save_lora, to_state_dict
from tests.support.measures import compute_relative_error
from tests.support.media_files import write_image
from tests.support.single_files import (
    QUANTIZED_LAYERS,
    get_native_tensors,
    load_test_tensors,
    quantize_layers,
    run_diffsynth_transformer,
    to_native_tensors,
    write_single_file,
)
from tests.support.stores import get_weight_downloads, open_and_load, read_directory

pytestmark = pytest.mark.slow

REQUEST = Request("A red ball.", canvas="64x32", duration=2, steps=2, seed=7, preset="quality")


def run_reference(pipeline, plan):
    result = run_reference_pipeline(pipeline, plan)
    return Latents(result["latents"].numpy(), result["audio_latents"].numpy())


def publish_metadata(hub):
    """Serve the released repo without any weight file."""
    directory = get_miniature_directory()
    hub.add_repo(RELEASED, {name: (directory / name).read_bytes() for name in list_metadata_files(directory)})


def test_comfyui_directory_needs_only_small_downloads(hub, model, tmp_path, capsys):
    publish_metadata(hub)
    for component, path in RELEASE_FILES.items():
        if component != "transformer_ref":
            write_single_file(tmp_path / "ComfyUI/models" / path, get_native_tensors(component))
    original_files = read_directory(tmp_path / "ComfyUI")
    settings = make_settings(tmp_path / "cache", model_repo=RELEASED, comfyui_dir=tmp_path / "ComfyUI")
    loaded = h3_core.load(settings, compiled=False)
    assert "text_encoder, transformer, vae, audio_vae on the CPU: 0.0 GB to download" in capsys.readouterr().err

    request = replace(REQUEST, first_frame=write_image(tmp_path / "first.png", 64, 32))
    actual, expected = run_request(loaded, request), run_request(model, request)
    assert compute_latents_error(actual.latents, expected.latents) < 1e-5
    assert compute_relative_error(actual.waveform, expected.waveform) < 1e-4
    assert abs(actual.yuv.astype(int) - expected.yuv).max() <= 1
    assert not get_weight_downloads(hub)
    assert read_directory(tmp_path / "ComfyUI") == original_files
    assert get_preset_names(loaded.checkpoint, settings)[0] == "turbo"
    assert loaded.checkpoint.name == f"{RELEASED} with minimax_h3_fl2va_pruned_int8_convrot"
    assert "transformer_ref" not in open_checkpoint(make_settings(model_repo=loaded.engine.weights.store)).configs

    os.utime(text_encoder_path := tmp_path / "ComfyUI/models" / RELEASE_FILES["text_encoder"], ns=(0, 0))
    _, text_encoder, vae, *_, transformer_ref = islice(describe_model(open_checkpoint(settings), settings), 6)
    assert text_encoder.endswith(f"not stored yet, from {text_encoder_path}")
    assert ", stored, from " in vae
    assert transformer_ref.endswith(f"not stored yet, from {RELEASED} on the Hub")

    fine_tune = shutil.copy(
        tmp_path / "ComfyUI/models" / RELEASE_FILES["transformer"], tmp_path / "ComfyUI/a.safetensors"
    )
    fine_tune_settings = replace(settings, transformer_file=str(fine_tune))
    assert get_preset_names(open_checkpoint(fine_tune_settings), fine_tune_settings)[0] == "quality"

    # A truncated Ref2VA file is not replaced by a download, and the store that may hold an earlier one is unchanged.
    (tmp_path / "ComfyUI/models" / RELEASE_FILES["transformer_ref"]).touch()
    stored_files = read_directory(loaded.engine.weights.store)
    without_ref2va = h3_core.load(settings, compiled=False)
    with pytest.raises(InputError, match="has no transformer_ref, which a request with references needs"):
        without_ref2va.plan(replace(REQUEST, references=(request.first_frame,)))
    assert have_equal_latents(generate_latents(without_ref2va, request), actual.latents)
    assert read_directory(loaded.engine.weights.store) == stored_files
    assert (
        "transformer_ref" not in open_checkpoint(make_settings(model_repo=without_ref2va.engine.weights.store)).configs
    )


@pytest.mark.parametrize(
    ("is_pruned", "number_format", "qkv_layout"),
    [
        (False, None, "interleaved"),
        (False, "int8", "stacked"),
        (False, "fp8", "stacked"),
        (True, None, "stacked"),
        (True, "int8", "stacked"),
        (True, "fp8", "stacked"),
    ],
)
def test_transformer_layout_gives_reference_latents(reference_pipeline, tmp_path, is_pruned, number_format, qkv_layout):
    tensors, metadata = get_native_tensors("transformer", is_pruned), None
    if qkv_layout == "interleaved":
        tensors = to_native_tensors("transformer", load_test_tensors("transformer"), is_interleaved=True)
        metadata = {"qkv_layout": "grouped"}
    layers = QUANTIZED_LAYERS if is_pruned else rf"{QUANTIZED_LAYERS}|blocks\.\d+\.adaln_proj\.linear"
    stored, restored = quantize_layers(tensors, {layers: number_format})
    if number_format is None:
        stored = {name: x if name == "adaln_t_table" else x.bfloat16() for name, x in stored.items()}
        restored = {name: x.float() for name, x in stored.items()}
    path = write_single_file(tmp_path / "minimax_h3_fl2va_bf16.safetensors", stored, metadata)
    loaded = h3_core.load(make_settings(transformer_file=path), compiled=False)

    transformer = reference_pipeline.transformer
    if not is_pruned:
        state = convert_minimax_h3_transformer_checkpoint_to_diffusers(restored, transformer.config, qkv_layout)
        transformer.load_state_dict(state)
    with run_diffsynth_transformer(transformer, restored) if is_pruned else nullcontext():
        expected = run_reference(reference_pipeline, loaded.plan(REQUEST))
    transformer.load_state_dict(load_test_tensors("transformer"))
    assert compute_latents_error(generate_latents(loaded, REQUEST), expected) < 1e-4


@pytest.mark.parametrize(
    "formats", [{QUANTIZED_LAYERS: "int8"}, {QUANTIZED_LAYERS: "nvfp4", r"model\.embed_tokens": "unrotated int8"}]
)
def test_quantized_text_encoder_gives_reference_latents(reference_pipeline, tmp_path, formats):
    stored, restored = quantize_layers(get_native_tensors("text_encoder"), formats)
    path = write_single_file(tmp_path / "encoder.safetensors", stored)
    loaded = h3_core.load(make_settings(text_encoder_file=path), compiled=False)

    language_model = reference_pipeline.text_encoder.model.language_model
    language_model.load_state_dict({name.removeprefix("model."): x for name, x in restored.items()}, strict=False)
    expected = run_reference(reference_pipeline, loaded.plan(REQUEST))
    reference_pipeline.text_encoder.load_state_dict(load_test_tensors("text_encoder"))
    assert compute_latents_error(generate_latents(loaded, REQUEST), expected) < 1e-4


def test_pruned_int8_release_is_downloaded_when_asked_for(hub, tmp_path):
    publish_metadata(hub)
    files = {
        component: quantize_layers(
            get_native_tensors(component, "transformer" in component), {QUANTIZED_LAYERS: "int8"}
        )
        for component in RELEASE_FILES
    }
    contents = {name: {key: x.contiguous().clone() for key, x in stored.items()} for name, (stored, _) in files.items()}
    hub.add_repo(COMFY_RELEASE, {path: save(contents[component]) for component, path in RELEASE_FILES.items()})
    settings = make_settings(tmp_path / "cache", model_repo=COMFY_RELEASE, quant="int8")
    weights = open_and_load(settings)

    # At the test sizes, these two have the engine's rotation. The VAE's rows are interleaved by head.
    layer, file_codes = weights.components["transformer"].blocks[2].out, contents["transformer"]
    assert layer.weight[0].equal(file_codes["blocks.2.attn.out_proj.weight"].flip(1))
    assert layer.scale.equal(file_codes["blocks.2.attn.out_proj.weight_scale"][:, 0])
    for name, key, tolerance in (("qkv", "attn.to_qkv", 1e-6), ("fc2", "ff.w2", 0.01)):
        expected = files["vae"][1][f"decoder.transformer_blocks.1.{key}.weight"]
        if name == "qkv":
            expected = expected.view(2, 3, 32, 64).transpose(0, 1).reshape(192, 64)
        assert (
            compute_relative_error(getattr(weights.components["vae"].blocks[1], name).unpack_weight(), expected)
            < tolerance
        )
    assert not list(settings.cache.rglob("minimax*.safetensors"))

    hub.requests.clear()
    assert open_and_load(settings).store == weights.store
    assert not hub.requests
    from_store = open_and_load(make_settings(model_repo=weights.store, quant="int8")).components["transformer"]
    assert from_store.adaln_t_table.equal(contents["transformer"]["adaln_t_table"])


def test_calibration_uses_the_only_local_transformer(source_directory, tmp_path):
    path = write_single_file(tmp_path / RELEASE_FILES["transformer_ref"], get_native_tensors("transformer_ref"))
    checkpoint = open_checkpoint(make_settings(model_repo=source_directory, transformer_ref_file=path))
    transformers = []

    def record_transformer(task):
        transformers.append(task.transformer)
        return [TaskFinished({}, ())]

    next(measure_rates(record_transformer, checkpoint, torch.device("cpu"), Precision.FP32))
    assert transformers == ["transformer_ref"]


@pytest.mark.parametrize(("option", "pattern"), [("--merge", "outer.safetensors"), ("--fold-for", "folds/*")])
def test_convert_includes_the_only_transformer_that_a_lora_fits(source_directory, tmp_path, capsys, option, pattern):
    path = write_single_file(tmp_path / RELEASE_FILES["transformer"], get_native_tensors("transformer"))
    lora = save_lora(tmp_path / "a.safetensors", to_state_dict(sample_pairs(time=True), "transformer_ref."))
    variables = make_environment(tmp_path / "cache", H3_MODEL_REPO=source_directory, H3_TRANSFORMER_FILE=path)
    with patch.dict(os.environ, variables, clear=True):
        assert main(["convert", option, str(lora)]) == 0
    assert len(list(Path(capsys.readouterr().out.strip(), "transformer_ref").glob(pattern))) == 1


def test_built_in_preset_gets_its_fold_on_local_copy(hub, model, source_directory, tmp_path):
    """Its LoRA is downloaded at first use there, which is after the weights were loaded."""
    settings = make_settings(tmp_path / "cache", model_repo=source_directory)
    source = load_presets(settings)["draft"]["transformer_ref"].lora
    *repo, file = source.split("/")
    loaded = h3_core.load(settings, compiled=False)
    hub.add_repo("/".join(repo), {file: save(to_state_dict(sample_pairs(time=True), infix=".default"))})

    request = replace(REQUEST, preset="draft", references=(write_image(tmp_path / "reference.png", 64, 64),))
    with_preset = generate_latents(loaded, request)
    assert len(loaded.engine.weights.get_extra_folds("transformer_ref")) == 1
    assert compute_latents_error(with_preset, generate_latents(model, replace(request, preset="quality"))) > 0.05
