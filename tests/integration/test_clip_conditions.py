"""Keyframes, soundtracks and edits on the miniature: conditioning tokens stay, and the mp4 keeps the input's media."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from h3_core import Keyframe
from h3_engine.model.transformer import AUDIO, CONDITION_AUDIO, CONDITION_VIDEO, VIDEO
from h3_engine.vae.encoder import encode_audio, encode_video
from tests.support.features import BASE_REQUEST, get_feature_files, record_forward_calls
from tests.support.generation import collect_outputs, generate_latents
from tests.support.measures import compute_relative_error
from tests.support.media_files import (
    decode_audio_with_ffmpeg,
    decode_frames_with_ffmpeg,
    find_click_times,
    make_indexed_frame,
    read_frame_indices,
    run_ffprobe,
    write_audio,
    write_video,
)

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def files(model):
    return get_feature_files(model)


def generate_and_decode(model, directory, **fields):
    """Generate at 128x64. Return the report, and the frames and audio that FFmpeg decodes from the mp4."""
    path = directory / "out.mp4"
    report = model.generate(replace(BASE_REQUEST, canvas="128x64", **fields), path)
    frames, (video, audio) = decode_frames_with_ffmpeg(path, 128, 64), run_ffprobe(path)["streams"]
    assert len(frames) == report.frames
    assert float(audio["duration"]) == pytest.approx(float(video["duration"]), abs=1 / 32_000)
    return report, frames, decode_audio_with_ffmpeg(path)


def match_source_pixels(frames):
    """Return whether each pixel equals that of the same frame of a `write_video` file."""
    source = np.stack([make_indexed_frame(index) for index in range(len(frames))])
    return np.abs(frames.astype(int) - source).max(axis=-1) < 16


def find_changed_frames(frames):
    return np.flatnonzero(match_source_pixels(frames).mean(axis=(1, 2)) < 0.7)


def read_source_indices(path):
    return read_frame_indices(decode_frames_with_ffmpeg(path, 128, 64, "fps=24"))


@torch.no_grad()
def encode_source(model, plan):
    return encode_video(model.engine.weights.components["vae"], plan.tasks[0].source_video.frames, CPU).numpy()


@pytest.mark.parametrize("num_references", [0, 1])
def test_keyframes_are_conditions_at_their_times(model, files, num_references):
    keyframes, references = (Keyframe(1.5, files.image), Keyframe(0.5, files.image)), (files.image,) * num_references
    plan = model.plan(replace(BASE_REQUEST, last_frame=files.image, keyframes=keyframes, references=references))
    ((sequence, *_),), _ = record_forward_calls(model, plan)
    layout, prompt_inputs = sequence.layout, plan.tasks[0].prompt_inputs
    first_tokens = layout.video_indices[::2]  # of each latent frame
    times, origin = layout.positions[first_tokens, 0], len(prompt_inputs.token_ids) + num_references
    assert (times[:3] - origin).tolist() == pytest.approx([55 * 5 / 3, 36 * 5 / 3, 12 * 5 / 3])
    assert layout.timestep_indices[first_tokens].tolist() == [CONDITION_VIDEO] * (3 + num_references) + [VIDEO] * 17
    assert times[3 + num_references] == origin
    assert layout.num_tokens == plan.seq_len
    assert plan.mode == ("ref2va" if num_references else "fl2va")
    assert len(prompt_inputs.vision_inputs["image_grid_thw"]) == 1  # the reference, or else the last frame


def test_soundtrack_is_condition_at_every_step(model, files):
    plan = model.plan(replace(BASE_REQUEST, soundtrack=files.song, steps=2))
    calls, outputs = record_forward_calls(model, plan)
    assert len(calls) == 2
    for sequence, _, generated_audio, conditioning, _ in calls:
        assert not len(generated_audio)
        assert (sequence.layout.timestep_indices[sequence.layout.audio_indices] == CONDITION_AUDIO).all()
        assert conditioning.timesteps[CONDITION_AUDIO] == 1
    with torch.no_grad():
        waveform = plan.tasks[0].soundtrack.waveform[:, : 93 * 800]
        expected = encode_audio(model.engine.weights.components["audio_vae"], waveform, CPU)
    assert np.array_equal(outputs.latents.audio, expected.numpy())
    assert not np.array_equal(outputs.latents.video, generate_latents(model, replace(BASE_REQUEST, steps=2)).video)


def test_soundtrack_is_mp4_audio_across_windows(model, files, tmp_path):
    fields = {"soundtrack": files.song, "duration": 5, "window_prompts": ("Then it rolls.",)}
    report, _, waveform = generate_and_decode(model, tmp_path, **fields)
    assert find_click_times(waveform) == pytest.approx([0.5, 1.75, 3.0, 4.5], abs=0.001)
    assert any("song.wav is cut" in warning for warning in report.warnings)


def test_generated_audio_fades_in_after_short_soundtrack(model, tmp_path):
    plan = model.plan(replace(BASE_REQUEST, soundtrack=write_audio(tmp_path / "short.wav", 1)))
    waveform, soundtrack = collect_outputs(model.run(plan)).waveform, plan.tasks[0].soundtrack
    assert soundtrack.conditioning_mask.tolist() == [True] * 40 + [False] * 53
    assert np.array_equal(waveform[:, :32_000], soundtrack.waveform[:, :32_000])
    assert waveform[:, 33_000:].std() > 0
    assert np.abs(waveform[:, 32_000:32_010]).max() < 0.1 * np.abs(waveform[:, 33_000:]).max()


def test_new_sound_generates_only_audio_tokens(model, files):
    plan = model.plan(replace(BASE_REQUEST, source=files.silent, new_sound=True))
    ((sequence, generated_video, *_),), _ = record_forward_calls(model, plan)
    assert not len(generated_video)
    assert (sequence.layout.timestep_indices[sequence.layout.audio_indices] == AUDIO).all()


def test_new_sound_keeps_every_frame(model, files, tmp_path):
    _, frames, waveform = generate_and_decode(model, tmp_path, source=files.silent, new_sound=True)
    assert read_frame_indices(frames) == read_source_indices(files.silent)
    assert waveform.std() > 0


def test_retake_changes_only_latents_and_samples_in_range(model, files):
    plan = model.plan(replace(BASE_REQUEST, source=files.clip, retake=(0.8, 1.2), steps=2))
    latents, waveform, _ = collect_outputs(model.run(plan))
    changed_latents = np.flatnonzero((latents.video != encode_source(model, plan)).any(axis=(0, 1, 3, 4)))
    assert changed_latents.tolist() == [6, 7, 8]  # frames 18 to 29
    changed_samples = np.flatnonzero((waveform != plan.output.passthrough.waveform).any(axis=0))
    assert changed_samples[[0, -1]] == pytest.approx([24_000, 40_000], abs=2)
    assert any("from 0.75 s to 1.25 s" in warning for warning in plan.warnings)


def test_retake_changes_only_frames_in_range(model, files, tmp_path):
    _, frames, _ = generate_and_decode(model, tmp_path, source=files.clip, retake=(0.8, 1.2))
    assert len(frames) == 50
    assert find_changed_frames(frames).tolist() == list(range(18, 30))


@pytest.mark.slow
def test_retake_in_long_video_samples_only_nearby_frames(model, tmp_path):
    source = write_video(tmp_path / "long.mp4", 17, clicks_at=(1, 16))
    report, frames, waveform = generate_and_decode(model, tmp_path, source=source, retake=(8, 9))
    changed = find_changed_frames(frames)
    assert len(frames) == 408
    assert 189 <= changed[0] <= 192
    assert 215 <= changed[-1] <= 218
    assert report.rows < 900
    assert read_frame_indices(frames[219:]) == list(range(219, 408))
    waveform = waveform.copy()
    waveform[:, 7 * 32_000 : 10 * 32_000] = 0
    assert find_click_times(waveform) == pytest.approx([1, 16], abs=0.001)


def test_mask_changes_only_masked_tokens(model, files, tmp_path):
    _, frames, waveform = generate_and_decode(model, tmp_path, source=files.clip, mask=files.mask)
    is_kept = match_source_pixels(frames).reshape(50, 2, 32, 4, 32).mean(axis=(0, 2, 4)) > 0.7
    assert is_kept.tolist() == [[True, True, True, False], [True] * 4]
    assert find_click_times(waveform) == pytest.approx([0.25, 1.0, 1.8], abs=0.001)


@pytest.mark.slow
def test_strength_is_initial_sigma(model, files):
    errors = []
    for strength in (0.05, 0.5, 1):
        plan = model.plan(replace(BASE_REQUEST, source=files.clip, strength=strength, steps=3))
        calls, outputs = record_forward_calls(model, plan)
        assert len(calls) == 3
        assert calls[0][3].timesteps[VIDEO] == pytest.approx(1 - strength, abs=1e-6)
        assert np.array_equal(outputs.waveform, plan.output.passthrough.waveform)
        errors.append(compute_relative_error(outputs.latents.video, encode_source(model, plan)))
    assert errors[0] < errors[1] / 5 < errors[2] / 5


@pytest.mark.parametrize("name", ["clip", "silent"])
def test_video_extension_starts_with_whole_input(model, files, tmp_path, name):
    path = getattr(files, name)
    input_indices = list(range(50)) if name == "clip" else read_source_indices(path)
    report, frames, waveform = generate_and_decode(model, tmp_path, extend=path, soundtrack=files.song)
    assert report.frames == len(input_indices) + 51
    assert read_frame_indices(frames[: len(input_indices)]) == input_indices
    expected_clicks = [0.25, 1.0, 1.8] * (name == "clip") + [len(input_indices) / 24 + time for time in (0.5, 1.75)]
    assert find_click_times(waveform) == pytest.approx(expected_clicks, abs=0.001)
