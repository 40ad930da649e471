"""LoRAs across full and pruned transformers, and with a separate strength on audio tokens."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import h3_core
from h3_core import InputError, Latents, Lora, Request
from h3_engine.media.mp4 import read_settings
from h3_engine.model.adaln_table import OUTPUT_LAYER
from h3_engine.model.transformer import LoraState
from h3_engine.schema.serialization import parse_lora
from h3_engine.weights.conversion.converter import convert_checkpoint
from h3_engine.weights.conversion.lora_merge import read_lora_merge
from tests.support.checkpoints import get_miniature_directory, make_settings
from tests.support.generation import compute_latents_error, generate_latents, run_reference_pipeline
from tests.support.lora_files import sample_pairs, save_lora, to_native_names, to_state_dict, write_plain_lora
from tests.support.measures import compute_relative_error
from tests.support.single_files import (
    get_native_tensors,
    get_published_table,
    hook_linears,
    is_adaln_layer,
    load_test_tensors,
    prune_tensors,
    publish_tables,
    read_table,
    write_single_file,
)

pytestmark = pytest.mark.slow

REQUEST = Request("A red ball.", canvas="64x32", duration=2, steps=2, seed=7)
AUDIO_TAG = 2


@pytest.fixture(scope="module")
def pruned_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("pruned") / "minimax_h3_fl2va_pruned_bf16.safetensors"
    write_single_file(path, get_native_tensors("transformer", is_pruned=True))
    return h3_core.load(make_settings(transformer_file=path), compiled=False)


@pytest.fixture
def generate_reference(reference_pipeline, model):
    """A function that returns the latents of diffusers' full model, with each LoRA evaluated as its trainer does."""

    def generate_reference(*adapters):
        def add_loras(name, inputs, output, arguments):
            for pairs, (strength, audio_strength), table in adapters:
                if name in pairs:
                    is_pruned = table is not None and is_adaln_layer(name)
                    down, up = pairs[name]
                    term = F.linear(
                        F.linear(read_table(table, arguments["timestep"]) if is_pruned else inputs, down), up
                    )
                    output = output + term * torch.where(find_audio(name, term, arguments), audio_strength, strength)
            return output

        with hook_linears(reference_pipeline.transformer, add_loras):
            result = run_reference_pipeline(reference_pipeline, model.plan(REQUEST))
        return Latents(result["latents"].numpy(), result["audio_latents"].numpy())

    return generate_reference


def find_audio(name, output, arguments):
    """Return a mask of the elements of a linear's `output` that affect only audio tokens."""
    is_audio = arguments["token_tags"] == AUDIO_TAG
    if name == "norm_out.linear":  # one row per distinct timestep
        return torch.isin(torch.arange(len(output)), arguments["timestep_indices"][is_audio])[:, None]
    if is_adaln_layer(name):  # one third of the columns per modality
        return torch.arange(output.shape[-1]) * 3 // output.shape[-1] == AUDIO_TAG
    return is_audio[:, None] if name.startswith("transformer_blocks") else torch.tensor(name.startswith("audio"))


def sample_pruned_pairs(width=8):
    return {
        name: (10 * down[:, :width] if is_adaln_layer(name) else down, up)
        for name, (down, up) in sample_pairs().items()
    }


def write_ai_toolkit_lora(directory, pairs, base_version=None):
    metadata = {"ss_base_model_version": base_version} if base_version else None
    return save_lora(
        directory / "style.safetensors", to_state_dict(to_native_names(pairs), "diffusion_model."), metadata
    )


def generate_with_loras(model, *loras):
    return generate_latents(model, replace(REQUEST, loras=loras))


def generate_merged(model, lora):
    merge = read_lora_merge([lora], model.checkpoint, model.settings)
    store = convert_checkpoint(model.checkpoint, model.settings, merge=merge, omitted=["transformer_ref"])
    return generate_latents(h3_core.load(make_settings(model_repo=store), compiled=False), REQUEST)


@pytest.mark.parametrize(
    ("base_version", "trained_on"), [(None, "transformer"), ("minimax_h3_ref2va", "transformer_ref")]
)
def test_pruned_lora_reads_table_of_its_own_transformer(
    hub, model, pruned_model, generate_reference, tmp_path, base_version, trained_on
):
    publish_tables(hub)
    lora = Lora(write_ai_toolkit_lora(tmp_path, pairs := sample_pruned_pairs(), base_version), 0.7)
    expected = generate_reference((pairs, (0.7, 0.7), get_published_table(trained_on)))
    for base in (model, pruned_model):
        assert compute_latents_error(generate_with_loras(base, lora), expected) < 1e-4
    if trained_on == "transformer":
        assert compute_latents_error(generate_merged(model, lora), expected) < 1e-3
    else:
        other_table = generate_reference((pairs, (0.7, 0.7), get_published_table("transformer")))
        assert compute_latents_error(other_table, expected) > 0.01


def test_full_lora_applies_to_pruned_model(pruned_model, generate_reference, tmp_path):
    lora = Lora(write_plain_lora(tmp_path / "style.safetensors", pairs := sample_pairs()), 0.7)
    expected = generate_reference((pairs, (0.7, 0.7), None))
    assert compute_latents_error(generate_with_loras(pruned_model, lora), expected) < 1e-4
    assert compute_latents_error(generate_merged(pruned_model, lora), expected) < 1e-4


def test_time_embedder_is_read_by_range_requests(hub, pruned_model, tmp_path):
    hub.add_repo("owner/h3", get_miniature_directory())
    settings = replace(pruned_model.settings, model_repo="owner/h3", cache=tmp_path)
    request = replace(REQUEST, loras=(Lora(write_plain_lora(tmp_path / "a.safetensors", sample_pairs())),))
    plans = (h3_core.plan(request, h3_core.open_checkpoint(settings), settings), pruned_model.plan(request))
    downloaded, local = (load_file(plan.sampling.loras.loras[0].adaln_table)["adaln_t_table"] for plan in plans)
    assert downloaded.equal(local)
    assert all(each.headers["Range"] for each in hub.requests if each.path.endswith(".safetensors"))


def test_replaced_adaln_keeps_pruned_biases(model, pruned_model):
    pruned, timesteps = prune_tensors(load_test_tensors("transformer")), torch.tensor([0.0, 0.3001, 0.999, 1.0])
    layers = {OUTPUT_LAYER: "norm_out.linear", 3: "transformer_blocks.3.adaln_proj.linear"}
    weights = {index: pruned[f"{name}.weight"].flip(0) for index, name in layers.items()}
    coordinates = read_table(pruned["adaln_t_table"], timesteps)
    expected = {index: F.linear(coordinates, weights[index], pruned[f"{name}.bias"]) for index, name in layers.items()}
    for base in (model, pruned_model):
        transformer = base.engine.weights.components["transformer"]
        replacement = transformer.make_adaln_replacement(pruned["adaln_t_table"], weights, {})
        conditioning = transformer.embed_timesteps(timesteps, LoraState(adaln_replacement=replacement))
        assert compute_relative_error(conditioning.output_modulation, expected[OUTPUT_LAYER]) < 1e-4
        assert compute_relative_error(conditioning.modulations[3].transpose(0, 1).reshape(4, -1), expected[3]) < 1e-4


def test_lora_that_cannot_be_mapped_is_rejected(model, pruned_model, tmp_path):
    with pytest.raises(InputError, match="AdaLN table of width 4"):
        model.plan(replace(REQUEST, loras=(Lora(write_ai_toolkit_lora(tmp_path, sample_pruned_pairs(4))),)))
    time_lora = Lora(write_plain_lora(tmp_path / "time.safetensors", sample_pairs(time=True)))
    with pytest.raises(InputError, match="time embedder, which a pruned checkpoint lacks"):
        pruned_model.plan(replace(REQUEST, loras=(time_lora,)))
    with pytest.raises(InputError, match="omit its audio scale"):
        model.plan(replace(REQUEST, loras=(replace(time_lora, audio_scale=0),)))
    with pytest.raises(InputError, match="has an audio scale"):
        read_lora_merge([replace(time_lora, audio_scale=0)], model.checkpoint, model.settings)


def test_audio_scale_applies_to_audio_tokens(model, generate_reference, tmp_path):
    """In diffusers, audio and video share the output norm's row at the first step, so that layer is left out."""
    style = {name: pair for name, pair in sample_pairs(1).items() if name != "norm_out.linear"}
    voice = sample_pairs(2, rank=3, only="attn")
    style_path, voice_path = (write_plain_lora(tmp_path / name, pairs) for name, pairs in (("a", style), ("b", voice)))
    loras = (parse_lora(f"{style_path}:0.8:0"), Lora(voice_path, 0, audio_scale=-1.5))
    expected = generate_reference((style, (0.8, 0.0), None), (voice, (0.0, -1.5), None))
    assert compute_latents_error(generate_with_loras(model, *loras), expected) < 1e-4
    assert compute_latents_error(generate_with_loras(model, Lora(style_path, 0.8)), expected) > 0.05


def test_audio_scale_applies_to_output_norm_and_is_recorded(model, tmp_path):
    lora = Lora(write_plain_lora(tmp_path / "a.safetensors", sample_pairs(only="norm_out")), audio_scale=0)
    request = replace(REQUEST, steps=1, loras=(lora,))
    adapted, base = generate_latents(model, request), generate_latents(model, replace(request, loras=()))
    assert compute_relative_error(adapted.audio, base.audio) == 0
    assert compute_relative_error(adapted.video, base.video) > 0.01

    report = model.generate(request, tmp_path / "clip.mp4")
    assert (report.loras[0]["strength"], report.loras[0]["audio_strength"]) == (1, 0)
    assert read_settings(tmp_path / "clip.mp4")["loras"][0]["audio_scale"] == 0


def test_untrained_lora_gets_warning(model, tmp_path):
    pairs = {name: (down, 0 * up) for name, (down, up) in sample_pairs().items()}
    path = write_plain_lora(tmp_path / "step0.safetensors", pairs)
    (warning,) = model.plan(replace(REQUEST, loras=(Lora(path),))).warnings
    assert warning.startswith("step0.safetensors has no effect")
    assert not model.plan(replace(REQUEST, loras=(Lora(write_plain_lora(tmp_path / "a", sample_pairs())),))).warnings


def test_taomate_config_gives_alpha(model, tmp_path):
    tensors = to_state_dict(to_native_names(sample_pairs(only="ff.net.2")))
    path = save_lora(tmp_path / "adapter_model.safetensors", {key[:-7].lower(): x for key, x in tensors.items()})
    (tmp_path / "adapter_config.json").write_text(json.dumps({"rank": 4, "alpha": 2}))
    (lora,) = model.plan(replace(REQUEST, loras=(Lora(path),))).sampling.loras.loras
    assert {target.scale for target in lora.adapter.targets} == {0.5}
