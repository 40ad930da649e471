"""Requests with several tasks on the miniature: windows, extensions and variations, and what survives a failure."""

import pickle
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from h3_core import CancelledError, GenerationError, InputError, Latents, Progress, Report
from h3_engine import geometry
from h3_engine.media.mp4 import read_settings
from h3_engine.media.yuv import rgb_to_yuv420
from h3_engine.sampling.sequence_layout import patchify_video
from h3_engine.vae.decoder import FullDecoder, decode_audio
from tests.support.features import BASE_REQUEST, get_feature_files, record_forward_calls
from tests.support.generation import collect_outputs
from tests.support.measures import compute_relative_error
from tests.support.media_files import decode_frames_with_ffmpeg, run_ffprobe, write_video

THREE_WINDOWS = replace(BASE_REQUEST, duration=5, window_prompts=("Two.", "Three."))
THIRD_WINDOW_SAMPLING = Progress("sample", 0, 1, 3, 3)
TWO_WINDOW_FRAMES = 85


@pytest.fixture(scope="module")
def files(model):
    return get_feature_files(model)


@pytest.fixture(scope="module")
def three_window_events(model):
    return list(model.run(model.plan(THREE_WINDOWS)))


@torch.no_grad()
def decode_whole_clip(model, latents):
    """Return (waveform, YUV frames)."""
    components = model.engine.weights.components
    frames = torch.cat(list(FullDecoder(components["vae"]).iter_frames(torch.tensor(latents.video))), 1)
    return decode_audio(components["audio_vae"], torch.tensor(latents.audio)).numpy(), rgb_to_yuv420(frames).numpy()


def assert_two_windows_kept(model, directory, num_frames):
    assert len(decode_frames_with_ffmpeg(directory / "a.mp4", 64, 32)) == num_frames
    audio_duration = float(run_ffprobe(directory / "a.mp4")["streams"][1]["duration"])
    assert audio_duration == pytest.approx(num_frames / 24, abs=0.033)
    assert model.plan(replace(BASE_REQUEST, extend=directory / "a.latents")).output.num_frames == 90 + 51
    assert sorted(path.name for path in directory.iterdir()) == ["a.latents", "a.mp4"]


@pytest.mark.slow
def test_latents_extension_keeps_earlier_latents(model, tmp_path):
    latents_path, num_frames = tmp_path / "start.latents", 56
    model.generate(replace(BASE_REQUEST, canvas="32x32"), tmp_path / "out.mp4", latents_path)
    for index, (duration, num_added) in enumerate([(14, 340), (2, 51)]):  # the second replays its input in two windows
        before, next_path = load_file(latents_path), tmp_path / f"{index}.latents"
        plan = model.plan(replace(BASE_REQUEST, extend=latents_path, duration=duration, canvas=None))
        events = list(model.run(plan))
        *_, report = model.write(plan, events, tmp_path / "out.mp4", next_path)
        latents_path, num_frames, after = next_path, num_frames + num_added, load_file(next_path)
        assert report.frames == num_frames
        assert plan.latents_hold_clip
        assert after["video"].shape[2] == geometry.count_video_latents(num_frames)
        assert after["audio"].shape[2] == geometry.count_audio_latents(num_frames)
        assert all(np.array_equal(after[key][:, :, : prefix.shape[2]], prefix) for key, prefix in before.items())
    assert np.array_equal(collect_outputs(events).yuv, decode_whole_clip(model, Latents(**after))[1])


@pytest.fixture(scope="module")
def long_video(model):
    """(plan, the transformer's arguments, outputs) of a video with 21 windows."""
    prompts = tuple(f"Scene {'long ' * (index % 3)}" for index in range(20))
    plan = model.plan(replace(BASE_REQUEST, canvas="32x32", duration=31, window_prompts=prompts))
    return plan, *record_forward_calls(model, plan)


@pytest.mark.slow
def test_windows_decode_like_one_clip(model, long_video):
    plan, calls, (latents, waveform, yuv) = long_video
    assert len(calls) == 21
    assert len(yuv) == plan.output.num_frames == 753
    assert abs(waveform.shape[1] - geometry.count_audio_samples(753)) <= 400
    expected_waveform, expected_yuv = decode_whole_clip(model, latents)
    assert np.array_equal(yuv, expected_yuv)
    assert waveform.shape == expected_waveform.shape
    assert compute_relative_error(waveform, expected_waveform) < 1e-2


@pytest.mark.slow
@torch.no_grad()
def test_window_is_conditioned_on_overlap(model, long_video):
    plan, calls, (latents, _, _) = long_video
    transformer = model.engine.weights.components["transformer"]
    max_text_tokens = max(len(task.prompt_inputs.token_ids) for task in plan.tasks)
    for task, (sequence, *_) in zip(plan.tasks[1:], calls[1:], strict=True):
        layout, window, start = sequence.layout, task.window, task.window.start // 17 * 5
        times = layout.positions[layout.video_indices[[0, 7]], 0]
        assert times.tolist() == [max_text_tokens + window.start * (5 / 3)] * 2
        audio = torch.tensor(latents.audio[0, :, window.audio_range.start :][:, : task.overlap.num_audio_latents].T)
        audio_hidden = sequence.hidden[layout.audio_indices[: len(audio)]]
        assert torch.allclose(audio_hidden, transformer.audio_proj_in(audio), atol=1e-5)
        expected = transformer.proj_in(patchify_video(torch.tensor(latents.video[:, :, start : start + 7])))
        assert compute_relative_error(sequence.hidden[layout.video_indices[:7]], expected) < 0.01


@pytest.mark.parametrize("failing_event", [THIRD_WINDOW_SAMPLING, Progress("decode", 17, 39, 3, 3)])
def test_error_keeps_finished_windows(model, three_window_events, tmp_path, failing_event):
    def iter_events():
        for event in three_window_events:
            if isinstance(event, Progress) and event == failing_event:
                raise GenerationError("No quota.")
            yield event

    writer = model.write(model.plan(THREE_WINDOWS), iter_events(), tmp_path / "a.mp4", tmp_path / "a.latents")
    report, num_frames = (
        next(event for event in writer if isinstance(event, Report)),
        TWO_WINDOW_FRAMES + failing_event.done,
    )
    assert (report.complete, report.windows, report.frames) == (False, 2, num_frames)
    with pytest.raises(GenerationError, match=r"No quota\. The first 2 of 3 windows are kept in a\.mp4"):
        next(writer)
    assert_two_windows_kept(model, tmp_path, num_frames)


def test_closing_writer_keeps_finished_windows(model, three_window_events, tmp_path):
    writer = model.write(model.plan(THREE_WINDOWS), three_window_events, tmp_path / "a.mp4", tmp_path / "a.latents")
    next(event for event in writer if event == THIRD_WINDOW_SAMPLING)
    writer.close()
    assert_two_windows_kept(model, tmp_path, TWO_WINDOW_FRAMES)


def test_cancel_event_closes_run_and_keeps_finished_windows(model, tmp_path):
    plan, cancel_event = model.plan(THREE_WINDOWS), threading.Event()
    events = model.run(plan)
    writer = model.write(plan, events, tmp_path / "a.mp4", tmp_path / "a.latents", cancel_event=cancel_event)
    next(event for event in writer if event == THIRD_WINDOW_SAMPLING)
    cancel_event.set()
    report = next(writer)
    assert next(events, None) is None
    assert (report.complete, report.windows, report.frames) == (False, 2, TWO_WINDOW_FRAMES)
    with pytest.raises(CancelledError, match="2 of 3 windows are kept"):
        next(writer)
    assert_two_windows_kept(model, tmp_path, TWO_WINDOW_FRAMES)


def test_cancel_event_in_first_window_leaves_no_file(model, tmp_path):
    plan, cancel_event = model.plan(BASE_REQUEST), threading.Event()
    writer = model.write(plan, model.run(plan), tmp_path / "a.mp4", tmp_path / "a.latents", cancel_event=cancel_event)
    next(writer)
    cancel_event.set()
    with pytest.raises(CancelledError):
        next(writer)
    assert not list(tmp_path.iterdir())


def test_task_size_is_independent_of_video_length(model, files):
    def get_max_task_bytes(duration):
        fields = {"duration": duration, "soundtrack": files.song, "references": (files.image,)}
        plan = model.plan(replace(BASE_REQUEST, window_prompts=("On.",), **fields))
        return max(len(pickle.dumps(task)) for task in plan.tasks)

    assert get_max_task_bytes(300) < 1.1 * get_max_task_bytes(43)


@pytest.mark.slow
def test_variations_equal_single_requests_and_encode_once(model, files, tmp_path):
    request = replace(BASE_REQUEST, prompt="Three of these.", first_frame=files.image, soundtrack=files.song)
    components, calls = model.engine.weights.components, []

    def run_on_new_worker(task, context):
        model.engine.prompt_cache.clear()
        return model.run_task(*pickle.loads(pickle.dumps((task, context))))

    plan = model.plan(replace(request, variations=3))
    with (
        components["text_encoder"].register_forward_hook(lambda *_: calls.append("text_encoder")),
        components["vae"].model.encoder.register_forward_hook(lambda *_: calls.append("vae")),
    ):
        run_events = model.run(plan, run_task=run_on_new_worker)
        events = list(model.write(plan, run_events, tmp_path / "v.mp4", tmp_path / "v.latents"))
    assert calls == ["text_encoder", "vae"]
    assert [event.seed for event in events if isinstance(event, Report)] == [7, 8, 9]
    for seed, name in enumerate(("v", "v-2", "v-3"), 7):
        model.generate(replace(request, seed=seed), tmp_path / "one.mp4", tmp_path / "one.latents")
        actual, expected = load_file(tmp_path / f"{name}.latents"), load_file(tmp_path / "one.latents")
        assert all(np.array_equal(actual[key], expected[key]) for key in expected)
        assert read_settings(tmp_path / f"{name}.mp4") == read_settings(tmp_path / "one.mp4")


@pytest.mark.parametrize(("name", "expects_warning"), [("latents", False), ("generated", True)])
def test_incomplete_latents_file_gets_warning(model, files, tmp_path, name, expects_warning):
    request = replace(BASE_REQUEST, extend=getattr(files, name))
    report = model.generate(request, tmp_path / "a.mp4", tmp_path / "a.latents")
    assert any("a.latents lacks" in warning for warning in report.warnings) == expects_warning


def test_variation_cannot_overwrite_input(model, tmp_path):
    source = write_video(tmp_path / "a-2.mp4", 1)
    with pytest.raises(InputError, match=r"a-2\.mp4 is also an input"):
        model.generate(replace(BASE_REQUEST, extend=source, variations=2), tmp_path / "a.mp4")
    assert list(tmp_path.iterdir()) == [source]
