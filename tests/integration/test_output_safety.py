"""Finished work survives a full disk and signals; outputs replace no unrelated file and leak no private text."""

import json
import signal
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import h3_core
from h3_core import GenerationError, InputError, Keyframe, Lora, PromptChange, Report, Request, Shot, StreamRequest
from h3_engine.media import mp4_metadata
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.schema.constraints import validate_request
from h3_engine.schema.events import TaskFinished
from h3_engine.schema.stream_config import StreamConfig
from h3_studio.cli import main
from tests.support.disk import limit_file_size
from tests.support.generation import count_video_frames
from tests.support.media_files import run_ffmpeg, write_video

pytestmark = pytest.mark.usefixtures("working_directory")

SMALL_REQUEST = {"prompt": "A fox.", "canvas": "32x32", "duration": 2, "steps": 1}
LONG_REQUEST = Request("A fox.", canvas="32x32", duration=6, steps=1, seed=1, window_prompts=("It runs.",))
LONG_COMMAND = ["generate", "A fox.", "--canvas=32x32", "--duration=6", "--steps=1", "--window-prompt=It runs."]


@pytest.fixture(scope="module")
def long_run(model):
    plan = model.plan(LONG_REQUEST)
    return plan, list(model.run(plan))


def write_until_error(model, long_run, *paths):
    reports = []
    with pytest.raises(GenerationError) as error:
        reports.extend(event for event in model.write(*long_run, *paths) if isinstance(event, Report))
    return reports, error.value


def list_files():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.slow
def test_full_disk_keeps_frames_that_fit(model, long_run):
    list(model.write(*long_run, "a.mp4"))
    content, first_window = Path("a.mp4").read_bytes(), len(long_run[0].tasks[0].window.output_range)
    with limit_file_size(len(content) // 4):
        reports, error = write_until_error(model, long_run, "a.mp4")
    assert (reports, error.code, Path("a.mp4").read_bytes()) == ([], "disk_full", content)

    with limit_file_size(len(content)):
        (report,), error = write_until_error(model, long_run, "a.mp4", "a.latents")
    assert first_window <= count_video_frames("a.mp4") == report.frames < long_run[0].output.num_frames
    assert (report.complete, report.windows, list_files()) == (False, 1, ["a.mp4"])
    assert "a.mp4 could not be written" in str(error)
    assert f"{report.frames / 24:.2f} s are kept in a.mp4" in str(error)
    run_ffmpeg("-xerror -i a.mp4 -f null -")


def test_latents_that_do_not_fit_keep_mp4(model, long_run):
    plan, events = long_run
    large_events = [
        replace(event, video=event.video.repeat(64, 3)) if isinstance(event, h3_core.Latents) else event
        for event in events
    ]
    with limit_file_size(500_000):
        (report,), error = write_until_error(model, (plan, large_events), "a.mp4", "a.latents")
    assert (report.complete, count_video_frames("a.mp4"), list_files()) == (True, plan.output.num_frames, ["a.mp4"])
    assert str(error).startswith("a.latents could not be written")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_keeps_finished_windows(model, long_run, signal_number, capsys):
    def run_first_window(*_):
        for event in long_run[1]:
            yield event
            if isinstance(event, TaskFinished):
                signal.raise_signal(signal_number)

    default_handler = signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
    original_handler = signal.signal(signal_number, default_handler)  # the test run may ignore the signal
    try:
        with patch.object(h3_core, "load", return_value=model), patch.object(h3_core.Model, "run", run_first_window):
            assert main([*LONG_COMMAND, "-o", "a.mp4", "--save-latents", "a.latents"]) == 128 + signal_number
    finally:
        signal.signal(signal_number, original_handler)
    assert count_video_frames("a.mp4") == len(long_run[0].tasks[0].window.output_range)
    assert list_files() == ["a.latents", "a.mp4"]
    assert "The first 1 of 2 windows are kept in a.mp4." in capsys.readouterr().err


def test_signal_waits_for_finalization(model, long_run):
    def interrupt_and_finalize(writer, finalize=Mp4Writer._finalize_file):
        signal.raise_signal(signal.SIGTERM)
        finalize(writer)

    with (
        patch.object(h3_core, "load", return_value=model),
        patch.object(h3_core.Model, "run", return_value=long_run[1]),
        patch.object(Mp4Writer, "_finalize_file", interrupt_and_finalize),
    ):
        assert main([*LONG_COMMAND, "-o", "a.mp4", "--save-latents", "a.latents"]) == 143
    assert (count_video_frames("a.mp4"), list_files()) == (long_run[0].output.num_frames, ["a.latents", "a.mp4"])


def test_only_earlier_output_of_same_kind_is_replaced(model, long_run):
    for _ in range(2):
        list(model.write(*long_run, "a.mp4", "a.latents"))
    write_video(Path("a-2.mp4"), 0.2)
    Path("notes").write_text("notes")
    Path("empty.mp4").touch()
    request = Request("A fox.")
    h3_core.check_outputs(request, "empty.mp4", "a.latents")
    for arguments, name in [
        ((replace(request, variations=2), "a.mp4"), "a-2.mp4"),
        ((StreamRequest("A fox."), "a-2.mp4"), "a-2.mp4"),
        ((request, "notes"), "notes"),
        ((request, "b.mp4", "notes"), "notes"),
        ((request, "b.mp4", "a.mp4"), "a.mp4"),
    ]:
        with pytest.raises(InputError, match=f"^{name} exists and is not"):
            h3_core.check_outputs(*arguments)

    film = Request(storyboard=(Shot("A fox."),))
    for _ in range(2):
        h3_core.save_storyboard(film, "film.zip")
    with pytest.raises(InputError, match=r"^notes exists and is not a saved storyboard"):
        h3_core.save_storyboard(film, "notes")


FILES = {"loras": (Lora(Path("Jane.safetensors")),), "references": ("Jane.png",), "soundtrack": "Jane.wav"}
FRAMES = {"first_frame": "Jane.png", "last_frame": "Jane.png", "keyframes": (Keyframe(1, "Jane.png"),)}


@pytest.mark.parametrize("embed_prompt", [False, True])
@pytest.mark.parametrize(
    ("private_request", "num_prompts"),
    [
        (Request("Secret.", extend="Jane.mp4", music="Jane.wav", window_prompts=("Secret.",), **FILES), 2),
        (Request("Secret.", source="Jane.mp4", mask="Jane.png", **FRAMES), 1),
        (Request("Secret.", storyboard=(Shot("Secret.", **FILES, **FRAMES),)), 2),
        (StreamRequest("Secret.", opening="Jane.mp4", prompt_changes=(PromptChange(1, "Secret."),)), 2),
    ],
)
def test_tag_has_no_file_names_and_prompts_only_on_request(private_request, num_prompts, embed_prompt):
    request = validate_request(replace(private_request, embed_prompt=embed_prompt))
    if isinstance(request, Request):
        settings = mp4_metadata.make_clip_settings(request, (32, 32), 1, "quality", 1)
    else:
        settings = mp4_metadata.make_stream_settings(request, (32, 32), 1, StreamConfig())
    with Mp4Writer("a.mp4", 32, 32, 1, settings) as writer:
        writer.add_audio(np.zeros((2, 1), np.float32))
        writer.add_frames(np.zeros((1, 48, 32), np.uint8))
    content = Path("a.mp4").read_bytes()
    assert (content.count(b"Jane"), content.count(b"Secret.")) == (0, num_prompts * embed_prompt)
    assert mp4_metadata.read_settings("a.mp4") == settings


def run_batch(capsys, lines, *flags):
    texts = [line if isinstance(line, str) else json.dumps(SMALL_REQUEST | line) for line in lines]
    Path("jobs.jsonl").write_text("\n".join(texts))
    exit_code = main(["generate", "--batch", "jobs.jsonl", "--json", *flags])
    return exit_code, list(map(json.loads, capsys.readouterr().out.splitlines()))


@pytest.mark.parametrize(
    "first_line",
    [{"output": "a.mp4", "first_frame": "missing.png"}, {"output": "a.mp4", "sede": 1}, '{"output": "a.mp4",'],
    ids=["planning", "unknown key", "invalid JSON"],
)
def test_batch_line_fails_with_its_dependency(model, long_run, capsys, first_line):
    list(model.write(*long_run, "a.mp4"))
    lines = [first_line, {"extend": "a.mp4", "output": "b.mp4"}, {"ref": "b.mp4", "output": "c.mp4"}]
    exit_code, (_, second, third) = run_batch(capsys, lines)
    assert second["error"] == "jobs.jsonl, line 2: a.mp4 is the output of line 1, which failed."
    assert third["error"] == "jobs.jsonl, line 3: b.mp4 is the output of line 2, which failed."
    assert (exit_code, list_files()) == (2, ["a.mp4", "jobs.jsonl"])


@pytest.mark.slow
def test_dry_run_follows_chain(model, long_run, capsys):
    list(model.write(*long_run, "a-2.mp4"))  # longer than the clip that will replace it
    lines = [
        {"output": "a.mp4", "variations": 2},
        {"extend": "a-2.mp4", "output": "b.mp4"},
        {"ref": "b.mp4", "output": "c.mp4"},
        {"source": "a.mp4", "retake": [10, 11], "output": "d.mp4"},
    ]
    exit_code, (first, second, third, fourth) = run_batch(capsys, lines, "--dry-run")
    assert (first["frames"], second["frames"], third["labels"]) == (56, 56 + 51, [["<Video 1>", "<Audio 1>"]])
    assert "the source ends at 2.33 s" in fourth["error"]
    assert (exit_code, list_files()) == (2, ["a-2.mp4", "jobs.jsonl"])
