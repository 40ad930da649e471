"""flex, fast and instant against diffusers, the step cache, and restyling with a distilled LoRA."""

import hashlib
import json
import tomllib
from dataclasses import replace

import pytest
import torch
from diffusers import MiniMaxH3Scheduler
from diffusers.modular_pipelines import pika_h3_flex
from PIL import Image
from safetensors.torch import save

import h3_core
from h3_core import CheckpointError, InputError, Lora, Request
from h3_engine.cost.work import count_work
from h3_engine.model.transformer import AUDIO, VIDEO
from h3_engine.pipeline import memory_budget
from h3_engine.planning import presets
from h3_engine.planning.preset_file import BUILT_IN_FILE
from h3_engine.sampling.solver import get_step_sigmas
from h3_engine.schema.events import Latents, Progress
from tests.support.addons import make_addon_tensors
from tests.support.checkpoints import load_reference_pipeline
from tests.support.generation import (
    compute_latents_error,
    generate_latents,
    have_equal_latents,
    make_generator,
    run_reference_pipeline,
)
from tests.support.lora_files import merge_pairs, sample_pairs, save_lora, to_state_dict, write_plain_lora
from tests.support.measures import compute_relative_error
from tests.support.media_files import write_image, write_video
from tests.support.single_files import (
    is_adaln_layer,
    load_pruned_reference,
    load_test_tensors,
    prune_tensors,
    publish_tables,
)

REQUEST = Request("A red ball.", canvas="64x32", duration=2, seed=7)
BUILT_IN = tomllib.loads(BUILT_IN_FILE.read_text())


def with_preset(model, directory, name, **overrides):
    """Return `model` with the built-in preset `name` changed. An override of None removes its key."""
    lines = ["version = 1"]
    for mode, table in BUILT_IN[name].items():
        table = table | {"revision": None, "sha256": None, "alpha": None} | overrides
        lines.append(f"[{name}.{mode}]")
        lines += [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items() if value is not None]
    (path := directory / "presets.toml").write_text("\n".join(lines))
    return replace(model, settings=replace(model.settings, presets=path))


@pytest.mark.slow
@pytest.mark.parametrize("input_field", ["first_frame", "references"])
def test_flex_equals_diffusers_pipeline(model, tmp_path, monkeypatch, input_field):
    pairs, image_path = sample_pairs(1, only="transformer_blocks"), write_image(tmp_path / "image.png", 64, 32)
    flex_model = with_preset(model, tmp_path, "flex", lora=write_plain_lora(tmp_path / "flex.safetensors", pairs))
    has_references, image = input_field == "references", Image.open(image_path).convert("RGB")
    request = replace(REQUEST, preset="flex", **{input_field: (image_path,) if has_references else image_path})
    plan, components = flex_model.plan(request), load_reference_pipeline().components
    merge_pairs(components["transformer_ref" if has_references else "transformer"], pairs)
    for name, shift in (("scheduler", 12), ("audio_scheduler", 3)):
        components[name] = MiniMaxH3Scheduler(shift, stochastic_sampling=True, shift_provided_sigmas=True)
    pipeline = pika_h3_flex.PikaH3FlexBlocks().init_pipeline()
    pipeline.update_components(**{name: components[name] for name in pipeline.pretrained_component_names})
    monkeypatch.setattr(type(pipeline), "min_duration", 2)
    # The pipeline would enlarge the reference to a short edge of 1024.
    tier_rule = pika_h3_flex.before_encoder.resolve_tier_rule(32, 64)
    small_rule = type("Rule", (), {"reference_short_edge": 32, "short_edge": tier_rule.short_edge})
    monkeypatch.setattr(pika_h3_flex.before_encoder, "resolve_tier_rule", lambda *_: small_rule)
    inputs = {"references": [pika_h3_flex.PikaH3FlexImageReference(image)]} if has_references else {"image": image}
    expected = pipeline(
        prompt=request.prompt,
        height=32,
        width=64,
        num_frames=plan.output.num_frames,
        generator=make_generator(request.seed),
        output=["latents", "audio_latents"],
        **inputs,
    )
    actual = generate_latents(flex_model, request)
    assert compute_latents_error(actual, Latents(expected["latents"], expected["audio_latents"])) < 1e-4


def make_pi_h3_tensors():
    """Return LoRA pairs, and replacements for the tensors of the pruned test transformer."""
    pruned, generator = prune_tensors(load_test_tensors("transformer")), make_generator(0)
    outer_layers = ("proj_out.", "audio_proj_out.", "norm_out.")
    block_layers = tuple(f"transformer_blocks.1.{name}." for name in ("attn.to_out.0", "ff.net.0.proj", "ff.net.2"))
    replacements = {
        key: tensor + 0.3 * tensor.std() * torch.randn(tensor.shape, generator=generator)
        for key, tensor in pruned.items()
        if key.startswith(outer_layers + block_layers) or key.endswith("adaln_proj.linear.weight")
    }
    return sample_pairs(2, only="transformer_blocks.0.ff"), replacements, pruned


@pytest.mark.slow
def test_instant_equals_diffusers_with_replaced_tensors(hub, model, tmp_path, monkeypatch):
    publish_tables(hub)
    pairs, replacements, pruned = make_pi_h3_tensors()
    tensors = to_state_dict(pairs) | replacements | make_addon_tensors("pixel_head", model.checkpoint.configs)
    instant_model = with_preset(model, tmp_path, "instant", lora=save_lora(tmp_path / "pi.safetensors", tensors))
    plain_request, request = replace(REQUEST, steps=1), replace(REQUEST, preset="instant")
    before, actual, after = (generate_latents(instant_model, each) for each in (plain_request, request, plain_request))
    assert have_equal_latents(before, after)

    pipeline = load_reference_pipeline()
    unpruned = {key: tensor for key, tensor in replacements.items() if not is_adaln_layer(key.rpartition(".")[0])}
    pipeline.transformer.load_state_dict(unpruned, strict=False)
    merge_pairs(pipeline.transformer, pairs)
    for scheduler, sigma in ((pipeline.scheduler, 6 / 7), (pipeline.audio_scheduler, 0.6)):
        scheduler.register_to_config(shift_provided_sigmas=False)
        scheduler.set_timesteps(sigmas=[1, sigma, 0])
        scheduler.set_timesteps = lambda *_, **__: None
    with load_pruned_reference(pipeline.transformer, pruned | replacements):
        expected = run_reference_pipeline(pipeline, instant_model.plan(request))
    assert compute_latents_error(actual, Latents(expected["latents"], expected["audio_latents"])) < 1e-4

    approximations = instant_model.generate(request, tmp_path / "clip.mp4").approximations
    assert "pruned AdaLN and replaced tensors of the instant preset" in approximations
    assert "pixel head in place of the video decoder" in approximations

    monkeypatch.setattr(type(model.engine.weights), "can_reserve", lambda *_: False)
    monkeypatch.setattr(memory_budget, "get_chunked_denoising_bytes", lambda *_: 0)
    assert compute_latents_error(generate_latents(instant_model, request), actual) < 1e-4


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"context_embedder.weight": torch.zeros(2, 2)}, "'context_embedder.weight', which cannot replace"),
        ({"proj_out.weight": torch.zeros(2, 2)}, r"'proj_out.weight' as torch.float32 \(2, 2\)"),
        ({"proj_out.weight": None}, "lacks proj_out.weight"),
        ({"proj_out.bias": torch.full((96,), torch.nan)}, "values in proj_out that are not finite"),
    ],
)
def test_invalid_replacement_is_rejected_by_name(model, tmp_path, changes, reason):
    pairs, replacements, _ = make_pi_h3_tensors()
    tensors = {
        key: value for key, value in (to_state_dict(pairs) | replacements | changes).items() if value is not None
    }
    path = save_lora(tmp_path / "pi.safetensors", tensors)
    with pytest.raises(CheckpointError, match=reason):
        with_preset(model, tmp_path, "fast", lora=path).plan(replace(REQUEST, preset="fast"))
    with pytest.raises(InputError, match="only a preset can use it"):
        model.plan(replace(REQUEST, loras=(Lora(path),)))


def test_comfyui_export_of_pi_h3_names_the_presets(model, tmp_path):
    keys = "blocks.0.mlp.fc1.lora_A.weight", "blocks.0.adaln_proj.linear.weight", "final_layer.video_out.weight"
    path = save_lora(tmp_path / "pi.safetensors", {key: torch.ones(1) for key in keys})
    with pytest.raises(InputError, match="pi-H3's int8 files do; choose the preset fast or instant"):
        model.plan(replace(REQUEST, loras=(Lora(path),)))


@pytest.mark.parametrize(
    ("name", "video", "audio"),
    [("instant", [1, 0.857143], [1, 0.6]), ("fast", [1, 0.967742, 0.9, 0.666667], [1, 0.882353, 0.692308, 0.333333])],
)
def test_summary_has_published_sigmas_and_downloads_nothing(hub, checkpoint, settings, name, video, audio):
    request, released = replace(REQUEST, preset=name), replace(checkpoint, kind="released")
    sampling = presets.resolve_sampling(request, released, settings, is_summary=True)
    assert torch.allclose(torch.tensor(get_step_sigmas(sampling)).T, torch.tensor([video, audio]))
    assert (sampling.decoder, sampling.dense_steps, sampling.has_pending_lora) == ("pixel_head", 0, True)
    assert not hub.requests


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"preset": "fast", "references": ("image.png",)}, "not defined for a request with references"),
        ({"preset": "instant", "references": ("image.png",)}, "not defined for a request with references"),
        ({"preset": "flex", "steps": 8}, "noise levels are for 6"),
        ({"preset": "turbo", "step_cache": True}, "has no step cache"),
        ({"step_cache": True, "steps": 20}, "step cache is for 30"),
    ],
)
def test_unsupported_combination_is_rejected(hub, checkpoint, settings, fields, reason):
    with pytest.raises(InputError, match=reason):
        presets.resolve_sampling(replace(REQUEST, **fields), replace(checkpoint, kind="released"), settings)
    assert not hub.requests


def test_revision_and_sha256_pin_the_lora(hub, model, tmp_path):
    contents = [save(to_state_dict(sample_pairs(seed), "transformer.")) for seed in (1, 2)]
    repo = hub.add_repo("someone/pinned", {"lora.safetensors": contents[0]})
    pins = {"lora": "someone/pinned", "revision": repo.get_revision("main")[0]}
    repo.commit({"lora.safetensors": contents[1]}, "main")
    digests, request = [hashlib.sha256(each).hexdigest() for each in contents], replace(REQUEST, preset="flex")
    plan = with_preset(model, tmp_path, "flex", **pins, sha256=digests[0]).plan(request)
    assert plan.sampling.loras.loras[0].adapter.sha256 == digests[0]
    (directory := tmp_path / "other").mkdir()
    with pytest.raises(CheckpointError, match=f"has the SHA-256 {digests[0]}, and the preset expects {digests[1]}"):
        with_preset(model, directory, "flex", **pins, sha256=digests[1]).plan(request)


def test_cached_step_adds_stored_residual_to_first_block(model, tmp_path):
    cached_model = with_preset(model, tmp_path, "quality", steps=3, computed_steps=[0, 2])
    transformer, block_outputs, final_states = model.engine.weights.components["transformer"], [], []
    handles = [block.register_forward_hook(lambda *call: block_outputs.append(call[2])) for block in transformer.blocks]
    handles.append(transformer.norm_out.norm.register_forward_pre_hook(lambda _, x: final_states.append(x[0])))
    try:
        report = cached_model.generate(replace(REQUEST, step_cache=True), tmp_path / "clip.mp4")
    finally:
        for handle in handles:
            handle.remove()
    num_blocks = len(transformer.blocks)
    assert len(block_outputs) == 2 * num_blocks + 1
    expected = block_outputs[num_blocks] + block_outputs[num_blocks - 1] - block_outputs[0]
    video_states = final_states[2]  # each step normalizes video, then audio; video tokens are last in the sequence
    assert compute_relative_error(video_states, expected[-len(video_states) :]) < 1e-6
    assert "step cache (1 of 3 steps reused)" in report.approximations


def test_step_cache_halves_estimated_work(model):
    plain, cached = (
        count_work(model.summarize(replace(REQUEST, step_cache=step_cache)).workloads[0])
        for step_cache in (False, True)
    )
    for counter in ("row_steps", "attended_pairs"):
        assert cached[counter] / plain[counter] == pytest.approx((15 + 15 / 50) / 30)


@pytest.fixture
def turbo_model(model, tmp_path):
    return with_preset(model, tmp_path, "turbo", lora=write_plain_lora(tmp_path / "turbo.safetensors", sample_pairs()))


@pytest.mark.slow
@pytest.mark.parametrize(("strength", "expected_sigmas"), [(0.85, [0.85, 0.8, 12 / 19]), (0.63, [0.63])])
def test_restyle_uses_only_trained_levels(turbo_model, tmp_path, strength, expected_sigmas):
    source, timesteps = write_video(tmp_path / "source.mp4", 56 / 24, clicks_at=[1]), []
    request = replace(REQUEST, preset="turbo", source=source, strength=strength, keep_sound=False)
    transformer = turbo_model.engine.weights.components["transformer"]
    with transformer.register_forward_pre_hook(lambda _, arguments: timesteps.append(arguments[3].timesteps)):
        events = list(turbo_model.run(turbo_model.plan(request)))
    assert [1 - float(each[VIDEO]) for each in timesteps] == pytest.approx(expected_sigmas, abs=1e-6)
    assert timesteps[0][AUDIO] == 0  # new audio starts from pure noise
    assert Progress("sample", len(timesteps), len(timesteps)) in events


def test_restyle_under_trained_levels_uses_plain_weights(turbo_model, tmp_path):
    request = replace(
        REQUEST, preset="turbo", source=write_video(tmp_path / "source.mp4", 56 / 24, clicks_at=[1]), strength=0.5
    )
    plan = h3_core.plan(request, turbo_model.checkpoint, turbo_model.settings)
    assert (plan.sampling.preset, plan.sampling.steps, plan.sampling.loras) == ("quality", 8, None)
    assert "strength 0.5 is under every noise level that turbo was trained on" in plan.warnings[0]
    plan = h3_core.plan(replace(request, steps=10), turbo_model.checkpoint, turbo_model.settings)
    assert plan.sampling.steps == 10
    assert plan.warnings[0].startswith("The quality preset is used with 10 steps")
