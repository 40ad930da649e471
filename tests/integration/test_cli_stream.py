"""`h3 stream`, in this process."""

import json
import os
import signal
import threading
from pathlib import Path

import av
import pytest

from h3_engine.geometry import count_audio_samples
from h3_engine.media.mp4_metadata import read_settings
from h3_studio.cli import main
from tests.support.lora_files import sample_pairs, write_plain_lora
from tests.support.media_files import write_video
from tests.support.servers import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")

SMALL_STREAM = ["stream", "A fox.", "--canvas=64x64", "--steps=1"]


def count_frames(path):
    """Return the number of video frames, after checking that the audio has the same duration."""
    with av.open(path) as container:
        frame_count = sum(1 for _ in container.decode(video=0))
        assert container.streams.audio[0].duration == count_audio_samples(frame_count)
    return frame_count


@pytest.mark.slow
def test_all_flags(capsys):
    write_video(Path("start.mp4"), 1)
    write_plain_lora(Path("style.safetensors"), sample_pairs())
    sampling = "--duration=2 --seed=7 --chunk=10 --window=1 --sampler=euler --noisy-context --match-moments=0.5"
    files = "--opening=start.mp4 --lora=style.safetensors:0.5 --segments=segments -o fox.mp4 --json --embed-prompt"
    assert main([*SMALL_STREAM, *sampling.split(), *files.split(), "--then", "1.5=x=y\n2=z"]) == 0
    report, settings = json.loads(capsys.readouterr().out), read_settings("fox.mp4")
    assert (report["output"], report["seed"], report["frames"], count_frames("fox.mp4")) == ("fox.mp4", 7, 73, 73)
    assert len(list(Path("segments").iterdir())) == 4
    assert settings["loras"] == [{"name": "(file)", "scale": 0.5}]
    assert settings["stream"]["prompt_changes"] == [{"seconds": 1.5, "prompt": "x=y\n2=z"}]
    expected = {"steps": 1, "chunk": 10, "window": 1, "sampler": "euler", "noisy_context": True, "match_moments": 0.5}
    assert expected.items() <= settings["stream"]["recipe"].items()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_keeps_mp4_and_prints_report(capsys, signal_number):
    def send_signal():
        wait_until(Path("segments/segment-00000.mp4").exists, 120)
        os.kill(os.getpid(), signal_number)

    original_handler = signal.getsignal(signal_number)
    threading.Thread(target=send_signal, daemon=True).start()
    exit_code = main([*SMALL_STREAM, "--duration=600", "--segments=segments", "-o", "fox.mp4", "--json"])
    assert exit_code == 128 + signal_number
    report = json.loads(capsys.readouterr().out)
    assert not report["complete"]
    assert signal.getsignal(signal_number) is original_handler
    assert count_frames("fox.mp4") == report["frames"] == 17 * len(list(Path("segments").iterdir()))


def test_dry_run_writes_nothing(capsys):
    assert main([*SMALL_STREAM, "--dry-run", "--segments=segments"]) == 0
    assert capsys.readouterr().out.startswith("64x64, 10.12 s")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "No output is named"),
        ("-o a.mp4 --then Rain.", "SECONDS=PROMPT"),
        ("-o a.mp4 --then 99=Rain.", "where the stream ends"),
        ("-o a.mp4 --opening missing.mp4", "missing.mp4 was not found"),
        ("-o a.mp4 --segments used", "another stream's segments"),
        ("-o a.mp4 --segments start.mp4", "cannot hold the segments"),
        ("-o segments --segments segments", "both"),
        ("-o start.mp4 --opening start.mp4", "also an input"),
        ("-o nowhere/a.mp4", "cannot be written"),
    ],
)
def test_invalid_input_writes_nothing(capsys, arguments, message):
    write_video(Path("start.mp4"), 1)
    Path("used").mkdir()
    Path("used/segment-00003.mp4").touch()
    expected_paths = sorted(Path().rglob("*"))
    assert main([*SMALL_STREAM, *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == expected_paths
