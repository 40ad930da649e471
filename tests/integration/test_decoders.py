"""The add-on decoders in requests: their choice, their output, the joins of windows, streams and previews."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import h3_core
from benchmarks.decoder_accuracy import compare_decoders
from h3_core import CheckpointError, InputError, Progress
from h3_engine.media.yuv import rgb_to_yuv420
from h3_engine.model.transformer import VIDEO
from h3_engine.model.window_decoder import VideoStates
from h3_engine.offload.manager import OffloadManager
from h3_engine.pipeline import stages
from h3_engine.planning.addons import prepare_preview_decoder
from h3_engine.schema.events import TaskFinished
from h3_engine.vae.addon_decoders import make_video_decoder
from h3_engine.vae.stream_decoder import StreamDecoder
from tests.support.addons import make_addon_tensors, write_addon_file
from tests.support.checkpoints import make_settings
from tests.support.features import BASE_REQUEST, get_feature_files, record_forward_calls
from tests.support.generation import STREAM_REQUEST, collect_outputs, make_generator, run_request
from tests.support.lora_files import sample_pairs, save_lora, to_state_dict
from tests.support.media_files import write_video
from tests.support.single_files import publish_tables

REQUEST = replace(BASE_REQUEST, canvas="32x32")


@torch.no_grad()
def decode_latents(model, name, latents, states=None):
    decoder = model.engine.weights.components[name]
    return torch.cat(list(make_video_decoder(decoder).iter_frames(torch.tensor(latents), states)), dim=1)


def write_presets(directory, **tables):
    lines = [f"[{name}.fl2va]\nsteps = 2\n{keys}" for name, keys in tables.items()]
    (path := directory / "presets.toml").write_text("\n".join(["version = 1", *lines]))
    return path


@pytest.mark.parametrize(("decoder", "source"), [("light", "Sol-H3-VAE"), ("tiny", "taeh3")])
def test_decoder_changes_only_the_frames(addon_model, decoder, source):
    events = list(addon_model.run(addon_model.plan(replace(REQUEST, decoder=decoder))))
    actual, full = collect_outputs(events), run_request(addon_model, REQUEST)
    assert np.array_equal(actual.waveform, full.waveform)
    assert np.array_equal(
        actual.yuv, rgb_to_yuv420(decode_latents(addon_model, f"{decoder}_decoder", full.latents.video))
    )
    assert f"{decoder} video decoder ({source})" in events[-1].approximations


def test_estimates_follow_the_decoder(addon_model):
    requests = [replace(REQUEST, canvas="1344x768", decoder=decoder) for decoder in ("tiny", "light", "full")]
    tiny, light, full = (addon_model.estimate(addon_model.summarize(request)).seconds for request in requests)
    assert tiny < light < full


def test_missing_decoder_is_an_error_unless_the_preset_chose_it(checkpoint, tmp_path):
    settings = make_settings(presets=write_presets(tmp_path, quick='decoder = "light"'))
    with pytest.raises(InputError, match="H3_LIGHT_DECODER_FILE"):
        h3_core.plan(replace(REQUEST, decoder="light"), checkpoint, settings)
    plan = h3_core.plan(replace(REQUEST, preset="quick"), checkpoint, settings)
    assert plan.tasks[0].decoder is None
    assert plan.warnings[-1].startswith("The full decoder is used")


def test_request_overrides_the_presets_decoder(addon_model, checkpoint, tmp_path):
    settings = replace(addon_model.settings, presets=write_presets(tmp_path, quick='decoder = "light"'))
    for decoder, expected in ((None, "light_decoder"), ("full", "vae"), ("tiny", "tiny_decoder")):
        plan = h3_core.plan(replace(REQUEST, preset="quick", decoder=decoder), checkpoint, settings)
        assert plan.tasks[0].decoder_component == expected


@pytest.mark.parametrize("is_extension", [False, True], ids=["long video", "extension"])
def test_windows_fade_into_each_other(addon_model, is_extension):
    request = replace(BASE_REQUEST, decoder="light", duration=3.7, window_prompts=("It stops.",))
    if is_extension:
        request = replace(request, duration=2, window_prompts=(), extend=get_feature_files(addon_model).latents)
    outputs = run_request(addon_model, request)
    # The first window has 56 frames, and the second starts at frame 34.
    first = decode_latents(addon_model, "light_decoder", outputs.latents.video[:, :, :17])
    second = decode_latents(addon_model, "light_decoder", outputs.latents.video[:, :, 10:])[:, 17:]
    faded = first[:, 51:].lerp(second[:, :5], torch.arange(5).view(5, 1, 1) / 5)
    expected = rgb_to_yuv420(torch.cat([first[:, :51], faded, second[:, 5:]], dim=1)).int().numpy()
    assert np.abs(outputs.yuv - expected).max() <= 1
    assert np.abs(outputs.yuv[51] - rgb_to_yuv420(second[:, :1]).int().numpy()).max() > 2  # a cut would show


def test_continuation_fades_from_a_cached_shot(addon_model, tmp_path):
    model = replace(addon_model, settings=replace(addon_model.settings, cache=tmp_path))
    shots = h3_core.Shot("It bounces.", duration=2), h3_core.Shot("It stops.", duration=2, transition="continue")
    request = replace(REQUEST, prompt="", decoder="light", storyboard=shots)
    expected = run_request(model, request)
    max((tmp_path / "shots").glob("*.npz"), key=lambda path: path.stat().st_mtime_ns).unlink()
    assert model.plan(request).cached_task_indices == {0}
    assert np.array_equal(run_request(model, request).yuv, expected.yuv)

    # The first shot's latents stay the same, but the second fades from other frames.
    first_shot = replace(shots[0], decoder="tiny")
    run_request(model, replace(request, storyboard=(first_shot,)))
    plan = model.plan(replace(request, storyboard=(first_shot, shots[1])))
    assert ([task.decoder.name for task in plan.tasks], plan.cached_task_indices) == (
        ["tiny_decoder", "light_decoder"],
        {0},
    )
    actual = collect_outputs(model.run(plan)).yuv
    assert not np.array_equal(actual[51:56], expected.yuv[51:56])
    assert np.array_equal(actual[56:], expected.yuv[56:])


@pytest.mark.parametrize("decoders", [("full", "light"), ("light", "full")])
def test_continuation_fades_between_full_and_light_decoders(addon_model, tmp_path, decoders):
    model = replace(addon_model, settings=replace(addon_model.settings, cache=tmp_path))
    first_shot = h3_core.Shot("It bounces.", duration=56 / 24, decoder=decoders[0])
    request = replace(REQUEST, prompt="", storyboard=(first_shot,))
    tail = run_request(model, request).yuv[51:]  # and from here on, the first shot is cached
    second_shot = h3_core.Shot("It stops.", duration=2, transition="continue", decoder=decoders[1])
    outputs = run_request(model, replace(request, storyboard=(first_shot, second_shot)))
    latents = torch.tensor(outputs.latents.video[:, :, 10:])
    with torch.no_grad():
        batches = stages.decode_video(model.engine, latents, "light_decoder" if decoders[1] == "light" else "vae")
        second = np.concatenate([rgb_to_yuv420(batch).numpy() for batch in batches])[17:]
    weights = np.arange(5).reshape(5, 1, 1) / 5
    assert np.abs(outputs.yuv[51:56] - (tail * (1 - weights) + second[:5] * weights)).max() <= 0.51
    # The pipeline's latents have other strides, which can change a rounding.
    differences = np.abs(outputs.yuv[56:].astype(int) - second[5 : len(outputs.yuv) - 51])
    assert differences.max() <= 1
    assert differences.mean() < 1e-3
    assert not np.array_equal(tail[0], second[0])


@torch.no_grad()
def test_stream_with_tiny_decoder_equals_decoding_the_whole_clip(addon_model):
    events = list(
        addon_model.run(addon_model.plan(replace(STREAM_REQUEST, canvas="32x32", duration=2, decoder="tiny")))
    )
    assert len(collect_outputs(events).yuv) == 56
    assert "tiny video decoder (taeh3)" in next(e for e in events if isinstance(e, TaskFinished)).approximations

    components, video = addon_model.engine.weights.components, torch.randn(1, 24, 12, 2, 2, generator=make_generator(0))
    decoder = StreamDecoder(make_video_decoder(components["tiny_decoder"]), components["audio_vae"], 39)
    audio = torch.zeros(2, 32, 65)
    segments = [
        segment
        for chunks in zip(video.split(4, 2), audio.split(22, 2), strict=True)
        for segment in decoder.add_latents(*chunks)
    ]
    expected = decode_latents(addon_model, "tiny_decoder", video.numpy())
    assert torch.equal(torch.cat([frames for frames, _ in segments], dim=1), expected)


def test_last_preview_shows_the_clip_through_the_tiny_decoder(addon_model):
    events = list(addon_model.run(addon_model.plan(REQUEST), previews=True))
    (preview,) = [event.preview for event in events if isinstance(event, Progress) and event.preview is not None]
    expected = decode_latents(addon_model, "tiny_decoder", collect_outputs(events).latents.video).clamp(0, 1) * 255
    assert preview.shape == (32, 32, 32, 3)
    assert np.abs(preview[[0, -1]] - expected[:, [0, -1]].movedim(0, -1).numpy()).max() < 1
    assert addon_model.engine.latent_rgb_factors is None


@torch.no_grad()
def test_verify_flags_decoders_with_wrong_weights(addon_model):
    tiny, light = compare_decoders(addon_model, torch.randn(1, 24, 7, 2, 2, generator=make_generator(0)), "A ball.")
    assert list(tiny) == ["setting", "dB from the full decoder"]
    assert light["setting"] == "the light decoder (TOO DIFFERENT; check its file)"
    assert 0 < light["dB from taeh3"] < 20


def test_previews_fall_back_if_the_tiny_decoder_is_corrupt(checkpoint, tmp_path, caplog):
    (path := tmp_path / "taeh3.safetensors").write_bytes(b"not weights")
    assert prepare_preview_decoder(checkpoint, make_settings(tiny_decoder_file=path)) is None
    assert "taeh3.safetensors is not a safetensors file" in caplog.text


@pytest.mark.slow
def test_pixel_heads_decode_the_last_steps_states_and_switch_per_request(checkpoint, hub, tmp_path):
    publish_tables(hub)
    lora = to_state_dict(sample_pairs(only="to_out"), "transformer.")
    for seed, name in enumerate("ab"):
        save_lora(tmp_path / f"{name}.safetensors", lora | make_addon_tensors("pixel_head", checkpoint.configs, seed))
    save_lora(tmp_path / "headless.safetensors", lora)
    tables = {name: f'lora = "{name}.safetensors"\ndecoder = "pixel_head"' for name in ("a", "b", "headless")}
    tables["a"] += '\nlatent_lora = "headless.safetensors"'
    model = h3_core.load(make_settings(presets=write_presets(tmp_path, **tables)), compiled=False)
    weights, states, frames = model.engine.weights, [], []
    weights.offload_manager = OffloadManager(weights.components, torch.device("cpu"))
    weights.components["transformer"].blocks[-1].register_forward_hook(lambda *call: states.append(call[-1]))

    for name in "aba":
        calls, outputs = record_forward_calls(model, model.plan(replace(REQUEST, preset=name, steps=2, canvas="64x32")))
        sequence, _, _, conditioning, _ = calls[-1]
        last_states = VideoStates(states[-1][sequence.video_indices], conditioning.timesteps[VIDEO, None])
        expected = decode_latents(model, "pixel_head", outputs.latents.video, last_states)
        assert np.array_equal(outputs.yuv, rgb_to_yuv420(expected))
        frames.append(outputs.yuv)
    assert np.array_equal(frames[0], frames[2])
    assert not np.array_equal(frames[0], frames[1])

    events = model.run(model.plan(replace(REQUEST, preset="a", steps=2)), previews=True)
    assert [event.done for event in events if isinstance(event, Progress) and event.preview is not None] == [1]

    results = list(compare_decoders(model, torch.zeros(1, 24, 7, 2, 2), "A ball."))
    assert [result["setting"].split()[4] for result in results if "dB from the full decoder" in result] == ["a", "b"]
    assert any("headless cannot be loaded" in result["setting"] for result in results)

    def list_networks(**fields):
        tasks = model.plan(replace(REQUEST, preset="a", steps=2, **fields)).tasks
        return [(task.sampling.loras.loras[0].adapter.path.stem, task.decoder_component) for task in tasks]

    with_head, with_vae, clip_path = ("a", "pixel_head"), ("headless", "vae"), write_video(tmp_path / "clip.mp4")
    mixed_shots = [h3_core.Shot("A ball.", duration=2, decoder=each) for each in (None, "full", None)]
    assert list_networks(storyboard=mixed_shots) == [with_head, with_vae, with_head]
    shots = [h3_core.Shot("A ball.", duration=2, transition=each) for each in ("cut", "continue", "cut")]
    assert list_networks(prompt="", storyboard=tuple(shots)) == [with_vae, with_vae, with_head]
    assert list_networks(duration=15) == [with_head]
    assert list_networks(duration=16) == list_networks(duration=4, window_prompts=("It stops.",)) == [with_vae] * 2
    for fields in ({"decoder": "full"}, {"extend": clip_path}, {"source": clip_path, "retake": (0, 1)}):
        assert list_networks(**fields) == [with_vae]
    settings = replace(model.settings, upscaler_file=write_addon_file(tmp_path, "upscaler", checkpoint.configs))
    plan = h3_core.plan(replace(REQUEST, preset="a", steps=2, upscale=True), checkpoint, settings)
    stems = [task.sampling.loras.loras[0].adapter.path.stem for task in (plan.tasks[0].base_task, plan.tasks[0])]
    assert (stems, plan.tasks[0].decoder_component, plan.warnings) == (["headless", "a"], "pixel_head", ())
    assert collect_outputs(model.run(plan)).yuv.shape == (56, 96, 64)
    assert "pixel head decodes no long video" in model.plan(replace(REQUEST, preset="a", duration=16)).warnings[0]
    assert not model.plan(replace(REQUEST, preset="a")).latents_hold_clip  # so a server extends the mp4
    with pytest.raises(CheckpointError, match=r"headless\.safetensors lacks the tensor"):
        model.plan(replace(REQUEST, preset="headless"))
