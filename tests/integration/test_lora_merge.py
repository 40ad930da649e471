"""`h3 convert --merge`, compared with the same LoRA applied at run time and with a direct merge."""

import json
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import h3_core
from benchmarks.synthetic_weights import convert_in_memory
from h3_core import CheckpointError, InputError, Lora, Request
from h3_engine.model.adaln_fold import FOLD_RANK
from h3_engine.model.registry import create_empty_component
from h3_engine.schema.stream_config import StreamConfig, serialize_stream_config
from h3_engine.weights.conversion.converter import convert_checkpoint, get_store_directory
from h3_engine.weights.conversion.lora_merge import read_lora_merge
from h3_engine.weights.lora_folds import read_fold_requests
from h3_engine.weights.publish import push_store
from h3_engine.weights.source import open_checkpoint
from h3_studio.cli import main
from tests.support.checkpoints import make_environment, make_settings
from tests.support.generation import compute_latents_error, generate_latents
from tests.support.hub import WRITE_TOKEN
from tests.support.lora_files import (
    get_reference_transformer,
    sample_pairs,
    save_lora,
    to_native_names,
    to_state_dict,
    write_plain_lora,
)
from tests.support.media_files import write_image
from tests.support.stores import (
    ConversionInterruptedError,
    interrupt_after,
    list_converted_files,
    open_and_load,
    read_directory,
)

pytestmark = pytest.mark.slow

REQUEST = Request("A red ball.", canvas="64x32", duration=2, steps=2, seed=7)


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """The unmerged model, in a separate cache because these tests add extra folds to its store."""
    return h3_core.load(make_settings(tmp_path_factory.mktemp("cache")), compiled=False)


@pytest.fixture
def hub_token():
    return WRITE_TOKEN


def read_merge(base_model, *loras):
    return read_lora_merge(loras, base_model.checkpoint, base_model.settings)


def merge_loras(base_model, *loras, progress=None, folds=(), **checkpoint_fields):
    checkpoint = replace(base_model.checkpoint, **checkpoint_fields)
    return convert_checkpoint(checkpoint, base_model.settings, progress, folds, read_merge(base_model, *loras))


def load_store(store, base_model):
    return h3_core.load(replace(base_model.settings, model_repo=str(store)), compiled=False)


def test_command_output_matches_runtime_loras(base_model, tmp_path, capsys):
    all_pairs = to_native_names(sample_pairs(1, time=True), "interleaved")
    all_layers = save_lora(tmp_path / "all.safetensors", to_state_dict(all_pairs, infix=".default"))
    style = write_plain_lora(tmp_path / "style.safetensors", sample_pairs(2, rank=3))
    base_store = base_model.engine.weights.store
    base_files = read_directory(base_store)
    with patch.dict(os.environ, make_environment(base_model.settings.cache), clear=True):
        assert main(["convert", "--merge", f"{all_layers}:0.5", "--merge", str(style)]) == 0
    store = capsys.readouterr().out.strip()
    merged_model = load_store(store, base_model)
    assert store != str(base_store)
    assert read_directory(base_store) == base_files
    assert json.loads(base_files[Path("store.json")]).keys() == {"format", "width", "kind", "origin", "stamps"}

    folds = read_fold_requests(all_layers, base_model.checkpoint, base_model.settings)
    convert_checkpoint(base_model.checkpoint, base_model.settings, folds=folds)
    for request in (REQUEST, replace(REQUEST, references=(write_image(tmp_path / "reference.png", 64, 64),))):
        expected = generate_latents(base_model, replace(request, loras=(Lora(all_layers, 0.5), Lora(style))))
        assert compute_latents_error(generate_latents(merged_model, request), expected) < 1e-4
    assert compute_latents_error(generate_latents(base_model, request), expected) > 0.05
    report = merged_model.generate(REQUEST, tmp_path / "clip.mp4")
    assert report.model.endswith(" with all.safetensors:0.5 and style.safetensors:1 merged")
    assert merged_model.checkpoint.causal_lora() is None


def test_int8_merge_rounds_float32_sum_once(tmp_path):
    pairs, settings = sample_pairs(3), make_settings(quant="int8")
    checkpoint = open_checkpoint(settings)
    merge = read_lora_merge([Lora(write_plain_lora(tmp_path / "a.safetensors", pairs))], checkpoint, settings)
    store = convert_checkpoint(checkpoint, settings, merge=merge)
    actual = open_and_load(replace(settings, model_repo=str(store))).components["transformer"]

    merged_tensors = {name: weight.clone() for name, weight in get_reference_transformer().state_dict().items()}
    for name, (down, up) in pairs.items():
        merged_tensors[f"{name}.weight"].addmm_(up, down)
    empty_transformer = create_empty_component("transformer", checkpoint.configs["transformer"], settings.quant)
    expected = convert_in_memory(empty_transformer, merged_tensors)
    torch.testing.assert_close(actual.blocks.state_dict(), expected.blocks.state_dict(), rtol=0, atol=0)


def test_bfloat16_tensor_is_merged_in_float32(base_model, tmp_path):
    pairs = sample_pairs(3)
    merge = read_merge(base_model, Lora(write_plain_lora(tmp_path / "a.safetensors", pairs)))
    name, (down, up) = next(iter(pairs.items()))
    weight = get_reference_transformer().get_parameter(f"{name}.weight").detach().bfloat16()
    torch.testing.assert_close(merge.merge_tensor("transformer", f"{name}.weight", weight), weight.float() + up @ down)


def test_merged_time_embedder_gets_larger_basis(base_model, tmp_path):
    # Add 50 * (t - offset) to each hidden unit, with a different offset each, so each is nonlinear at a different t.
    reference = get_reference_transformer()
    start, end = reference.time_proj(torch.tensor([0.0, 1.0]))
    down = torch.stack([x / x.square().sum() for x in (end - start, start)])
    offsets = torch.linspace(-0.5, 0.5, reference.config.time_embed_hidden_dim)
    pairs = {"time_embedder.linear_1": (down, 50 * torch.stack([torch.ones_like(offsets), offsets], dim=1))}
    store = merge_loras(base_model, Lora(write_plain_lora(tmp_path / "time.safetensors", pairs)))
    transformer = load_store(store, base_model).engine.weights.components["transformer"]
    assert len(transformer.fold.basis) > FOLD_RANK
    with torch.no_grad():
        embedding = transformer.compute_timestep_embedding(torch.linspace(0, 1, 7))
        expected = reference.transformer_blocks[2].adaln_proj.linear(embedding)
        assert (transformer.fold(embedding, 2) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.usefixtures("report_every_file")
def test_interrupted_merge_resumes_and_detects_changed_lora(base_model, tmp_path):
    lora = Lora(write_plain_lora(tmp_path / "a.safetensors", sample_pairs(5)))
    merge = read_merge(base_model, lora)
    with pytest.raises(ConversionInterruptedError):
        merge_loras(base_model, lora, progress=interrupt_after(3))
    with pytest.raises(CheckpointError):
        load_store(get_store_directory(base_model.checkpoint, base_model.settings, merge), base_model)

    original_bytes = lora.source.read_bytes()
    lora.source.write_bytes(original_bytes[:100])
    with pytest.raises(CheckpointError, match="changed or removed"):
        convert_checkpoint(base_model.checkpoint, base_model.settings, merge=merge)
    lora.source.write_bytes(original_bytes)
    lines = []
    store = merge_loras(base_model, lora, progress=lines.append)
    assert 3 + len(list_converted_files(lines)) == len(list(store.glob("transformer*/*.safetensors")))
    assert (store / "vae/outer.safetensors").samefile(base_model.engine.weights.store / "vae/outer.safetensors")
    expected = generate_latents(base_model, replace(REQUEST, loras=(lora,)))
    assert compute_latents_error(generate_latents(load_store(store, base_model), REQUEST), expected) < 1e-4


def test_each_scale_gets_separate_store(base_model, tmp_path):
    path = write_plain_lora(tmp_path / "a.safetensors", sample_pairs(5))
    merges = [read_merge(base_model, Lora(path, scale)) for scale in (1.0, 0.5)]
    assert len({get_store_directory(base_model.checkpoint, base_model.settings, merge) for merge in merges}) == 2


def test_extra_fold_uses_merged_weights(base_model, tmp_path):
    style = Lora(write_plain_lora(tmp_path / "style.safetensors", sample_pairs(6)))
    time = Lora(write_plain_lora(tmp_path / "time.safetensors", sample_pairs(7, time=True, only="time_embedder")))
    folds = read_fold_requests(time, base_model.checkpoint, base_model.settings)[:1]
    merged_model = load_store(merge_loras(base_model, style), base_model)
    with pytest.raises(CheckpointError, match="same h3 convert --merge"):
        convert_checkpoint(merged_model.checkpoint, merged_model.settings, folds=folds)
    merge_loras(base_model, style, folds=folds)
    convert_checkpoint(base_model.checkpoint, base_model.settings, folds=folds)
    expected = generate_latents(base_model, replace(REQUEST, loras=(style, time)))
    assert compute_latents_error(generate_latents(merged_model, replace(REQUEST, loras=(time,))), expected) < 1e-4


def write_causal_lora(directory, config):
    state_dict = to_state_dict(sample_pairs(8, only="blocks.0.ff"), "transformer.")
    return Lora(save_lora(directory / "causal.safetensors", state_dict, serialize_stream_config(config)))


@pytest.mark.usefixtures("hub")
def test_published_merge_keeps_stream_config_and_identity(base_model, tmp_path):
    config = StreamConfig(chunk=3, steps=2)
    store = merge_loras(base_model, write_causal_lora(tmp_path, config), kind="released")
    push_store(base_model.engine.weights.store, "owner/plain")
    with pytest.raises(InputError, match="holds a plain store"):
        push_store(store, "owner/plain")
    push_store(store, "owner/merged")
    checkpoint = open_checkpoint(replace(base_model.settings, model_repo=push_store(store, "owner/merged")))
    assert checkpoint.causal_lora().stream_config == config
    assert (checkpoint.kind, checkpoint.name) == ("custom", "owner/merged with causal.safetensors:1 merged")


def test_two_causal_loras_are_rejected(base_model, tmp_path):
    state_dict = to_state_dict(to_native_names(sample_pairs(8, only="blocks.0.ff")), "base_model.model.dit.")
    raven = Lora(save_lora(tmp_path / "raven.safetensors", state_dict))
    assert read_merge(base_model, raven).manifest_entries[0].causal
    with pytest.raises(InputError, match="follows only one"):
        read_merge(base_model, raven, write_causal_lora(tmp_path, StreamConfig(chunk=3, steps=2)))


def test_ref2va_lora_leaves_other_transformer_unchanged(base_model, tmp_path):
    state_dict = to_state_dict(sample_pairs(9, only="blocks.0.ff"), "transformer_ref.")
    store = merge_loras(base_model, Lora(save_lora(tmp_path / "a.safetensors", state_dict)))
    unchanged, changed = "transformer/block-00.safetensors", "transformer_ref/block-00.safetensors"
    assert (store / unchanged).samefile(base_model.engine.weights.store / unchanged)
    assert not (store / changed).samefile(base_model.engine.weights.store / changed)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("a.safetensors:0", "scale of 0"),
        ("a.safetensors:21", "-20 to 20"),
        ("missing.safetensors", "not found"),
        ("other.safetensors", "lacks"),
        ("a.safetensors", "is a store"),
    ],
)
def test_invalid_merge_prints_one_line_and_writes_no_store(
    base_model, tmp_path, monkeypatch, capsys, argument, message
):
    monkeypatch.chdir(tmp_path)
    write_plain_lora(tmp_path / "a.safetensors", pairs := sample_pairs(only="context_embedder"))
    write_plain_lora(tmp_path / "other.safetensors", {"transformer_blocks.9.attn.to_q": pairs["context_embedder"]})
    variables = {"H3_MODEL_REPO": base_model.engine.weights.store} if message == "is a store" else {}
    with patch.dict(os.environ, make_environment(tmp_path / "cache", **variables), clear=True):
        assert main(["convert", "--merge", argument]) == 2
    stdout, stderr = capsys.readouterr()
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert message in stderr
    assert not (tmp_path / "cache" / "stores").exists()
