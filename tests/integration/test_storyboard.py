"""Storyboards: the shot cache, the assembled film, and the command line."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from h3_core import CancelledError, InputError, Report, Request, Shot
from h3_engine.geometry import SAMPLE_RATE, count_audio_samples
from h3_engine.media.mixing import TARGET_LEVEL_DB
from h3_engine.media.mp4 import read_settings
from h3_engine.output.shot_files import write_shot_files
from h3_engine.pipeline.shot_cache import estimate_cached_tasks
from h3_engine.planning import input_reader
from h3_engine.planning.planner import attach_shot_cache
from h3_engine.schema.events import DecodedAudio
from h3_studio.cli import main
from tests.support.generation import collect_outputs, count_video_frames, run_request
from tests.support.media_files import make_tone, write_audio, write_image

pytestmark = pytest.mark.slow

FIRST, SECOND, THIRD = Shot("A red ball.", 2), Shot("It bounces.", 2, transition="continue"), Shot("A blue ball.", 2)
REQUEST = Request(canvas="64x32", steps=1, storyboard=(FIRST, SECOND, THIRD))


@pytest.fixture(scope="module")
def plan_film(model, tmp_path_factory):
    """Plan REQUEST with other fields, on a cache of this module's own."""
    default_directory = tmp_path_factory.mktemp("shots")

    def plan_film(directory=default_directory, **fields):
        plan = model.plan(replace(REQUEST, **fields))
        return attach_shot_cache(plan, replace(plan.shot_cache, directory=directory))

    return plan_film


@pytest.fixture(scope="module")
def film(model, plan_film):
    """The outputs of REQUEST's first run, which fills the cache."""
    return collect_outputs(model.run(plan_film()))


def get_cache_hits(plan):
    return [index in plan.cached_task_indices for index in range(len(plan.tasks))]


def test_film_has_exact_length_and_shots_equal_clips(model, film, tmp_path):
    assert (len(film.yuv), film.waveform.shape[1]) == (144, count_audio_samples(144))
    clip = Request(FIRST.prompt, canvas="64x32", duration=2, steps=1, seed=0)
    model.generate(clip, tmp_path / "first.mp4", tmp_path / "first.latents")
    extended = run_request(model, replace(clip, prompt=SECOND.prompt, extend=tmp_path / "first.latents"))
    np.testing.assert_array_equal(film.yuv[:96], extended.yuv[:96])
    np.testing.assert_array_equal(film.yuv[96:], run_request(model, replace(clip, prompt=THIRD.prompt)).yuv[:48])


def test_cached_film_is_identical_and_runs_no_task(model, plan_film, film):
    plan = plan_film()
    assert (plan.pending_workloads, model.estimate(plan).seconds) == ([], 0)
    replayed = collect_outputs(model.run(plan, run_task=lambda *_: pytest.fail("a cached task ran")))
    np.testing.assert_array_equal(replayed.yuv, film.yuv)
    np.testing.assert_array_equal(replayed.waveform, film.waveform)


@pytest.mark.parametrize(
    ("fields", "expected_hits"),
    [
        ({"storyboard": (replace(FIRST, seed=1), SECOND, THIRD)}, [False, False, True]),
        ({"storyboard": (FIRST, replace(SECOND, prompt="It rolls far away."), THIRD)}, [True, False, True]),
        ({"storyboard": (FIRST, replace(SECOND, transition="cut"), THIRD)}, [True, False, True]),
        ({"storyboard": (FIRST, SECOND, replace(THIRD, duration=3))}, [True, True, False]),
        ({"storyboard": (THIRD, replace(FIRST, takes=(0, 5)), SECOND)}, [True, True, True]),
        ({"storyboard": (FIRST, THIRD, SECOND)}, [True, True, False]),
        ({"output_size": "128x64", "output_duration": 5.5}, [True, True, True]),
        ({"steps": 2}, [False, False, False]),
    ],
)
def test_change_invalidates_only_dependent_shots(plan_film, film, fields, expected_hits):
    assert get_cache_hits(plan_film(**fields)) == expected_hits


def test_estimate_finds_cached_shots_without_decoding(model, plan_film, tmp_path, monkeypatch):
    def make_shots(name):
        return replace(FIRST, first_frame=tmp_path / name), SECOND

    def estimate_hits(*shots):
        return estimate_cached_tasks(plan.shot_cache, model.summarize(replace(REQUEST, storyboard=shots)))

    write_image(tmp_path / "a.png"), write_image(tmp_path / "copy.png")
    plan = plan_film(tmp_path / "cache", storyboard=make_shots("a.png"))
    collect_outputs(model.run(plan))
    monkeypatch.setattr(input_reader, "read_image", lambda *_: pytest.fail("an image was decoded"))
    assert estimate_hits(THIRD, *make_shots("copy.png")) == {1, 2}
    Image.new("RGB", (128, 64)).save(tmp_path / "a.png")
    assert estimate_hits(*make_shots("a.png")) == set()
    for entry in (tmp_path / "cache").glob("*.npz"):
        entry.unlink()
    assert estimate_hits(*make_shots("copy.png")) == set()


def test_continuation_of_cached_shot_equals_uncached_run(model, plan_film, film, tmp_path):
    collect_outputs(model.run(plan_film(tmp_path, storyboard=(FIRST,))))
    plan = plan_film(tmp_path, storyboard=(FIRST, SECOND))
    assert get_cache_hits(plan) == [True, False]
    np.testing.assert_array_equal(collect_outputs(model.run(plan)).yuv, film.yuv[:96])


def test_key_follows_file_content_and_damaged_entry_is_replaced(model, plan_film, tmp_path):
    def plan_with_image(name):
        return plan_film(tmp_path / "cache", storyboard=[replace(FIRST, first_frame=tmp_path / name)])

    write_image(tmp_path / "a.png"), write_image(tmp_path / "copy.png")
    expected = collect_outputs(model.run(plan_with_image("a.png")))
    Image.new("RGB", (128, 64)).save(tmp_path / "a.png")
    assert get_cache_hits(plan_with_image("a.png")) + get_cache_hits(plan_with_image("copy.png")) == [False, True]

    (entry,) = (tmp_path / "cache").glob("*.npz")
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    np.testing.assert_array_equal(collect_outputs(model.run(plan_with_image("copy.png"))).yuv, expected.yuv)
    assert entry.read_bytes() != content


def test_levels_are_matched_and_unwritable_cache_only_warns(model, plan_film, tmp_path):
    amplitudes = iter([0.05, 0.6])

    def run_with_tone(task, context):
        for event in model.run_task(task, context):
            yield DecodedAudio(make_tone(2.3, 500, next(amplitudes))) if isinstance(event, DecodedAudio) else event

    (tmp_path / "file").touch()
    plan = plan_film(tmp_path / "file" / "cache", storyboard=(FIRST, THIRD))
    events = list(model.run(plan, run_task=run_with_tone))
    waveform = collect_outputs(events).waveform
    levels = [10 * np.log10(np.mean(half**2)) for half in np.split(waveform, 2, axis=1)]
    assert levels == pytest.approx([TARGET_LEVEL_DB] * 2, abs=0.3)
    assert np.abs(waveform[:, 2 * SAMPLE_RATE - 5 : 2 * SAMPLE_RATE + 5]).max() < 0.005
    assert "could not be cached" in events[-1].warnings[0]


def test_soundtrack_runs_through_cuts_unchanged(model, plan_film, tmp_path):
    samples = np.random.default_rng(0).uniform(-0.1, 0.1, (2, 8 * SAMPLE_RATE)).astype(np.float32)
    song = write_audio(tmp_path / "song.wav", rate=SAMPLE_RATE, codec="pcm_f32le", samples=samples)
    outputs = collect_outputs(model.run(plan_film(soundtrack=song, soundtrack_start=1)))
    np.testing.assert_allclose(outputs.waveform, samples[:, SAMPLE_RATE : 7 * SAMPLE_RATE], atol=1e-6)


def test_cancelled_film_keeps_finished_shots_and_their_files(model, plan_film, film, tmp_path):
    plan, cancel_event, reports = plan_film(), threading.Event(), []
    events = write_shot_files(plan, model.run(plan), tmp_path)

    def consume_events():
        for event in model.write(plan, events, tmp_path / "film.mp4", cancel_event=cancel_event):
            if isinstance(event, Report):
                reports.append(event)
            elif event.part == 3:
                cancel_event.set()

    with pytest.raises(CancelledError):
        consume_events()
    assert [(shot["start"], shot["seconds"]) for shot in reports[0].shots] == [(0, 2.125), (2.125, 1.875)]
    assert {path.stem for path in tmp_path.iterdir()} == {"film", "shot-1", "shot-2"}
    assert [count_video_frames(tmp_path / f"shot-{number}.mp4") for number in (1, 2)] == [51, 45]
    assert Image.open(tmp_path / "shot-2.jpg").size == (64, 32)
    stored_shots = read_settings(tmp_path / "film.mp4")["storyboard"]
    assert [(shot["seed"], shot["duration"]) for shot in stored_shots] == [(0, 2)] * 3


def test_latents_file_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="no common latents"):
        model.generate(REQUEST, tmp_path / "film.mp4", tmp_path / "film.latents")


def test_command_line_regenerates_only_the_changed_shot(working_directory, capsys):
    write_image(working_directory / "face.png")

    def run_command(seed, *arguments):
        shots = [{"prompt": "<Picture 1> waves.", "duration": 2}, {"prompt": "It runs.", "duration": 2, "seed": seed}]
        (working_directory / "film.json").write_text(json.dumps({"ref": "face.png", "shots": shots}))
        options = ["--canvas=64x32", "--steps=1", "--json", "-o", "film.mp4", *arguments]
        assert main(["generate", "--storyboard", "film.json", *options]) == 0
        report = json.loads(capsys.readouterr().out)
        return report["frames"], [shot["cached"] for shot in report["shots"]]

    assert run_command(1, "--save-inputs=inputs") == (96, [False, False])
    assert (working_directory / "inputs" / "shot2" / "ref1.png").exists()
    assert run_command(2) == (96, [True, False])
    assert run_command(1, "--dry-run") == (96, [True, True])
