"""`h3 generate`, `h3 convert` and usage errors, in this process."""

import gc
import json
from pathlib import Path
from unittest.mock import DEFAULT, patch

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import h3_core
from h3_engine.media.mp4_metadata import read_settings
from h3_studio.cli import main
from tests.support.cache import get_run_directory
from tests.support.hub import WRITE_TOKEN, MockHub
from tests.support.lora_files import sample_pairs, write_plain_lora
from tests.support.media_files import make_quadrant_image, write_audio, write_image, write_video

pytestmark = pytest.mark.usefixtures("working_directory")

SMALL_REQUEST = {"canvas": "64x64", "duration": 2, "steps": 1}
SMALL_FLAGS = [f"--{name}={value}" for name, value in SMALL_REQUEST.items()]


@pytest.fixture
def generate_clips(capsys):
    """A function that runs `h3 generate` and returns each clip's report merged with its mp4 settings."""

    def run_command(arguments):
        assert main(["generate", "A fox.", *arguments.split(), "--steps=1", "--json"]) == 0
        reports = map(json.loads, capsys.readouterr().out.splitlines())
        return [report | read_settings(report["output"]) for report in reports]

    return run_command


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "COMMAND"),
        ("generate fox", "add -o"),
        ("generate fox -o a.mp4 --steps many", "--steps"),
        ("generate fox -o a.mp4 --steps 0", "steps is 0"),
        ("generate fox -o a.mp4 --canvas wide", "canvas is 'wide'"),
        ("generate fox -o a.mp4 --preset none", "preset is 'none'"),
        ("generate fox -o a.mp4 --ref-start 1 --ref a.png", "goes after the --ref"),
        ("generate fox -o a.mp4 --ref a.png --ref empty.png --save-inputs inputs", "empty.png is empty"),
        ("generate fox -o a.mp4 --lora a.png", "a.png"),
        ("generate fox -o nowhere/a.mp4 --first-frame a.png --save-inputs inputs", "cannot be written"),
        (f"generate fox -o {'long' * 100}.mp4", "name too long"),
        (f"generate fox -o a.mp4 --save-latents {'long' * 100}", "name too long"),
        ("generate fox -o a.png --first-frame a.png", "is also an input"),
        ("generate fox -o a.mp4 --ref a.png --save-latents a.png", "is also an input"),
        ("generate fox -o a.mp4 --save-latents a.mp4", "both the clip and its latents"),
        ("generate fox --dry-run --save-latents a.safetensors", "makes no latents"),
        ("generate fox -o a.mp4 --keyframe a.png", "SECONDS=FILE"),
        ("generate fox -o a.mp4 --keyframe 1=missing.png", "--keyframe 'missing.png' was not found"),
        ("generate fox -o a.mp4 --source a.png --retake 2", "FROM-TO"),
        ("generate fox -o a.mp4 --new-sound", "needs a video"),
        ("generate fox -o a.png --keyframe 1=a.png", "is also an input"),
        ("generate --batch empty.png --seed 1", "leave out --seed"),
        ("compile --upload", "H3_AOTI_REPO"),
        ("compile --replace", "add --upload"),
        ("convert --fold-for a.png", "a.png"),
        ("serve --port 70000", "--port is 70000"),
    ],
)
def test_invalid_input_exits_2_before_loading_weights(working_directory, empty_cache, capsys, arguments, message):
    write_image(working_directory / "a.png")
    Path("empty.png").touch()
    expected_files = {path: path.read_bytes() for path in working_directory.iterdir()}
    assert main(arguments.split()) == 2
    stdout, stderr = capsys.readouterr()
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert message in stderr
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == expected_files
    assert not (empty_cache / "stores").exists()


@pytest.mark.slow
def test_reference_and_lora_flags(generate_clips):
    write_video(Path("dance.mp4"), 3, clicks_at=[1])
    write_image(Path("face.png"))
    write_plain_lora(Path("style.safetensors"), sample_pairs())
    arguments = "--ref dance.mp4 --ref-start 0.5 --ref-mute --ref face.png --lora style.safetensors:0.5 --seed 3"
    arguments += " --preset quality --ref-size match -o a.mp4 --save-latents a.safetensors --canvas 64x64 --duration 2"
    (clip,) = generate_clips(arguments)
    assert (clip["task"], clip["seed"], clip["labels"]) == ("ref2va", 3, [["<Video 1>"], ["<Picture 1>"]])
    references = [tuple(entry.values()) for entry in clip["references"]]
    assert references == [("(file)", 0.5, False), ("(file)", 0, True)]
    assert clip["loras"] == [{"name": "(file)", "scale": 0.5}]
    assert load_file("a.safetensors")["video"].shape == (1, 24, 17, 4, 4)


@pytest.mark.slow
def test_keyframe_and_variation_flags(generate_clips):
    write_image(Path("a=b.png"), 64, 64)
    first, second = generate_clips(
        "--canvas 64x64 --duration 2 --keyframe 1.5=a=b.png --variations 2 --seed 5 -o a.mp4"
    )
    assert (first["seed"], second["seed"], second["output"]) == (5, 6, "a-2.mp4")
    assert second["keyframes"] == [{"seconds": 1.5, "name": "(file)"}]


@pytest.mark.slow
def test_extend_window_and_soundtrack_flags(generate_clips):
    write_audio(Path("song.wav"))
    generate_clips("--canvas 32x32 --duration 2 --variations 2 -o a.mp4 --save-latents a.latents")
    (clip,) = generate_clips("--extend a-2.latents --window-prompt Dawn. --duration 4 --soundtrack song.wav -o b.mp4")
    assert (clip["frames"], clip["windows"], clip["soundtrack"]) == (56 + 102, 2, "(file)")


@pytest.mark.slow
def test_retake_mask_and_strength_flags(generate_clips):
    write_image(Path("a=b.png"), 64, 64)
    generate_clips("--canvas 64x64 --duration 2 -o a.mp4")
    (clip,) = generate_clips("--source a.mp4 --retake 0.5-1.5 --mask a=b.png --strength 0.5 -o c.mp4")
    assert (clip["retake"], clip["mask"], clip["strength"]) == ([0.5, 1.5], "(file)", 0.5)


@pytest.mark.slow
def test_new_sound_and_upsample_flags(generate_clips):
    generate_clips("--canvas 32x32 --duration 2 -o a.mp4")
    (clip,) = generate_clips("--source a.mp4 --new-sound --upsample --embed-prompt -o d.mp4")
    assert (clip["new_sound"], clip["rewritten_by"]) == (True, "builder")
    assert "[Shot 1] A fox." in clip["prompt"]


def test_variation_cannot_overwrite_input(capsys):
    write_video(Path("a-2.mp4"), 2)
    assert main(["generate", "A fox.", "--extend", "a-2.mp4", "--variations", "2", "-o", "a.mp4"]) == 2
    assert "a-2.mp4 is also an input" in capsys.readouterr().err


def test_dry_run_prints_prompt_notes(capsys):
    assert main(["generate", '<Video 1> says "Hello."', "--dry-run"]) == 0
    assert "h3: prompt: <Video 1> matches no input" in capsys.readouterr().err


def test_dry_run_prints_rewritten_prompt(capsys):
    assert main(["generate", '<Video 1> says "Hello."', "--dry-run", "--upsample"]) == 0
    assert "Rewritten by the builder.\nintegrated_multimodal_description: [Shot 1]" in capsys.readouterr().out


@pytest.mark.slow
def test_variations_print_rewritten_prompt_once(capsys):
    assert main(["generate", "A fox.", "--upsample", "--variations", "2", "-o", "a.mp4", *SMALL_FLAGS]) == 0
    stdout = capsys.readouterr().out
    assert stdout.count("[Shot 1] A fox.") == 1
    assert "a-2.mp4: " in stdout


def test_dry_run_saves_inputs_without_loading_weights(empty_cache, capsys):
    write_image(Path("a.png"))
    arguments = "--last-frame a.png --canvas 130x64 --dry-run --save-inputs inputs -o a.mp4 --json"
    assert main(["generate", "A fox.", *arguments.split()]) == 0
    estimate = json.loads(capsys.readouterr().out)
    assert (estimate["task"], estimate["width"], estimate["frames"]) == ("fl2va", 128, 124)
    assert estimate["booking"] >= estimate["seconds"]
    assert any("130x64 became 128x64" in warning for warning in estimate["warnings"])
    assert np.array_equal(Image.open("inputs/last-frame.png"), make_quadrant_image())
    assert not Path("a.mp4").exists()
    assert not (empty_cache / "stores").exists()


@pytest.mark.slow
def test_batch_continues_after_invalid_line(working_directory, capsys):
    lines = [{"output": "a.mp4"}, {"output": "b.mp4", "first_frame": "missing.png"}, {"output": "c.mp4", "seed": 9}]
    text = "\r\n\r\n".join([*(json.dumps({"prompt": "A fox."} | SMALL_REQUEST | line) for line in lines), "{"])
    Path("jobs.jsonl").write_text(text, "utf-8-sig")
    assert main(["generate", "--batch", "jobs.jsonl", "--json"]) == 2
    first, missing_file, third, invalid_json = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["output"], third["line"], read_settings("c.mp4")["seed"]) == ("a.mp4", 5, 9)
    assert "line 3: missing.png was not found" in missing_file["error"]
    assert "line 7" in invalid_json["error"]
    assert sorted(path.name for path in working_directory.glob("*.mp4")) == ["a.mp4", "c.mp4"]


def test_batch_continues_after_memory_error(capsys):
    Path("jobs.jsonl").write_text('{"prompt": "A", "output": "a.mp4"}\n{"prompt": "B", "output": "b.mp4"}')
    with patch("h3_core.plan", side_effect=[MemoryError, DEFAULT], wraps=h3_core.plan):
        assert main(["generate", "--batch", "jobs.jsonl", "--dry-run", "--json"]) == 1
    failure, estimate = map(json.loads, capsys.readouterr().out.splitlines())
    assert (failure["error"], estimate["line"]) == ("jobs.jsonl, line 1: MemoryError", 2)


@pytest.mark.slow
def test_convert_prints_store(capsys):
    assert main(["convert"]) == 0
    assert capsys.readouterr().out.startswith(str(get_run_directory() / "stores"))


@pytest.mark.slow
def test_convert_pushes_store(tmp_path, capsys):
    with MockHub() as hub, hub.connect(tmp_path, WRITE_TOKEN):
        assert main(["convert", "--push", "owner/store"]) == 0
    assert capsys.readouterr().out.startswith("owner/store@")


@pytest.mark.slow
def test_time_embedder_lora_requires_fold(empty_cache, capsys):
    write_plain_lora(Path("time.safetensors"), sample_pairs(time=True, only="time_embedder"))
    argv = ["generate", "A fox.", "-o", "a.mp4", "--lora", "time.safetensors", *SMALL_FLAGS]
    assert main(argv) == 2
    assert "--fold-for" in capsys.readouterr().err
    assert main(["convert", "--fold-for", "time.safetensors"]) == 0
    assert main(argv) == 0


@pytest.mark.slow
def test_outputs_with_maximum_name_length(working_directory):
    clip_name, latents_name = "狐" * 83 + ".mp4", "狐" * 81 + ".safetensors"  # 253 and 255 bytes
    assert main(["generate", "A fox.", "-o", clip_name, "--save-latents", latents_name, *SMALL_FLAGS]) == 0
    assert {path.name for path in working_directory.iterdir()} == {clip_name, latents_name}


def test_garbage_collector_is_enabled_after_error_during_imports():
    assert main(["stream", "A fox.", "--segments", "a.mp4", "-o", "a.mp4"]) == 2
    assert gc.isenabled()
