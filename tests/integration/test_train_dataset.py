"""How h3 train validates, reports and caches a dataset."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from h3_engine.media.audio import read_audio
from h3_engine.media.probe import probe_media
from h3_engine.media.video import read_frames
from h3_studio.cli import main
from h3_train.run import prepare_run
from tests.support.cache import get_run_directory
from tests.support.media_files import write_image, write_video
from tests.support.training import get_inference_transformer, have_equal_weights, make_small_settings, write_config


@pytest.fixture
def mixed_dataset(train_dataset):
    write_video(train_dataset / "tall.MP4", 3, fps=30, width=90, height=160, clicks_at=[1])
    (train_dataset / "tall.TXT").write_text("Two\r\nlines é.\r\n", "utf-16", newline="")
    (train_dataset / "clip1.txt").write_text("With a BOM.", "utf-8-sig")
    for name in ("unpaired.txt", "image.npz", "._clip0.mp4"):
        (train_dataset / name).write_text("Something.")
    return train_dataset


def test_all_unusable_clips_are_reported_before_loading_weights(run_train, train_dataset, monkeypatch):
    monkeypatch.setattr("h3_train.run.load_weights", None)
    content = write_video(train_dataset / "corrupt.mp4", 1, width=64, height=32).read_bytes()
    offset = content.index(b"mdat") + (content.rindex(b"moov") - content.index(b"mdat")) * 3 // 4
    (train_dataset / "corrupt.mp4").write_bytes(content[:offset] + b"\xff" * 200 + content[offset + 200 :])
    (train_dataset / "truncated.mp4").write_bytes(content[: len(content) // 2])
    (train_dataset / "text.mov").write_text("No video.")
    write_video(train_dataset / "short.mp4", 0.5)
    write_video(train_dataset / "narrow.mp4", 1, width=256, height=32)
    write_image(train_dataset / "image.mkv", format="PNG")
    for path in list(train_dataset.iterdir()):
        path.with_suffix(".txt").write_text("A caption.")
    (train_dataset / "clip0.txt").unlink()
    (train_dataset / "clip1.txt").write_text(" \n")
    (train_dataset / "clip2.txt").write_bytes("Café".encode("cp1252"))
    (line,) = run_train(exit_code=2).splitlines()
    for message in (
        "9 of 10 clips",
        "corrupt.mp4 is damaged",
        "truncated.mp4 is not a",
        "text.mov is not a",
        "short.mp4 is under 0.92 s",
        "narrow.mp4 is 256x32",
        "image.mkv is not a video",
        "clip0.mp4 has no caption",
        "clip1.txt is blank",
        "clip2.txt is not UTF-8",
    ):
        assert message in line
    assert not Path("run").exists()


def test_skipped_and_trimmed_files_are_reported(run_train, mixed_dataset):
    stderr = run_train("run", "--dry-run", duration=1.5)
    assert "caption: image.npz, unpaired.txt.\n" in stderr
    assert "Cut into clips of up to 1.62 s: tall.MP4 (2).\n" in stderr
    assert "The last frames are not used: tall.MP4.\n" in stderr
    assert "17n + 5 frames: clip0.mp4, clip1.mp4, clip2.mp4, clip3.mp4.\n" in stderr
    assert not Path("run").exists()


def test_cropped_clips_are_reported(run_train):
    assert "Cropped by a tenth or more: clip0.mp4" in run_train("run", "--dry-run", canvas="32x32")


def test_distillation_reports_unpaired_and_shared_captions(run_train, train_dataset):
    shutil.copy(train_dataset / "clip1.mp4", train_dataset / "clip1.mov")
    (train_dataset / "README.txt").write_text("No caption.")
    stderr = run_train("run", "--dry-run", objective="few-step")
    assert "though they have no clip: README.txt.\n" in stderr
    assert "they share: clip1.mov, clip1.mp4.\n" in stderr
    assert "The student's first update is at step 5" in stderr


def test_unread_config_is_reported(train_dataset, capsys):
    write_config()
    shutil.copy("run.toml", train_dataset)
    assert main(["train", "clips", "-o", "run", "--dry-run"]) == 0
    assert "--config names no file: run.toml.\n" in capsys.readouterr().err


def test_clips_keep_their_shape_and_caption(mixed_dataset):
    write_config(duration=1.5)
    job = prepare_run(mixed_dataset, Path("run.toml"), Path("run"), make_small_settings())
    clips = {clip.name: (clip.caption, clip.shape) for clip in job.train_clips + job.held_out_clips}
    assert clips["tall.MP4"] == ("Two\nlines é.", (39, 128, 64))
    assert clips["tall.MP4 at 1.62 s"] == ("Two\nlines é.", (22, 128, 64))
    assert clips["clip1.mp4"] == ("With a BOM.", (22, 32, 64))


def test_clips_of_a_long_video_are_consecutive(train_dataset):
    Path("long").mkdir()
    write_video(Path("long/a.mp4"), 66 / 24, fps=30, width=64, height=32, clicks_at=[0.3, 1.2, 2.5])
    write_config(trigger="ohwx")
    clips = prepare_run(Path("long"), Path("run.toml"), Path("run"), make_small_settings()).train_clips
    assert [clip.start_frame for clip in clips] == [0, 22, 44]
    frames, _ = read_frames(clips[0].media, 0, 66, (64, 32))
    assert np.array_equal(np.concatenate([clip.read_frames(0, 22) for clip in clips]), frames)
    assert np.array_equal(clips[2].read_frames(21, 1)[0], frames[-1])
    waveform, _ = read_audio(clips[0].media, 0, 88_000)
    click_index = np.abs(waveform[0, 58_667:]).argmax()
    assert abs(np.abs(clips[2].read_waveform()[0]).argmax() - click_index) < 100


@pytest.mark.parametrize(("requested", "expected"), [("int8", "int8"), ("fp8", "int8"), ("bf16", "bf16")])
def test_precision_without_a_backward_is_replaced(train_dataset, requested, expected):
    job = prepare_run(train_dataset, None, Path("run"), make_small_settings(quant=requested))
    assert job.settings.quant == expected
    assert ("Training at int8" in job.notes[0]) == (requested != expected)


@pytest.mark.slow
def test_run_of_an_earlier_version_keeps_its_clips_and_precision(run_train, train_dataset):
    run_train(steps=1, held_out=0)
    manifest = json.loads(Path("run/run.json").read_text())
    del manifest["dataset_version"]
    Path("run/run.json").write_text(json.dumps(manifest))
    write_image(train_dataset / "uncaptioned.png")
    os.environ["H3_QUANT"] = "int8"
    for steps in (2, 3):
        stderr = run_train(steps=steps, held_out=0)
        assert "caption: uncaptioned.png.\n" in stderr
        assert "on 4 clips" in stderr
        assert "Training at fp32" in stderr


@pytest.mark.slow
def test_images_alone_train_and_are_sampled_as_videos(run_train, train_dataset):
    shutil.rmtree(train_dataset)
    (train_dataset / "photos").mkdir(parents=True)
    write_image(train_dataset / "photos" / "a.jpg")
    assert "In photos: a.jpg has no caption" in run_train(exit_code=2)
    assert "need videos" in run_train(trigger="ohwx", first_frame=True, exit_code=2)
    assert "only caption of: photos/a.jpg." in run_train(trigger="ohwx", canvas="64x32", sample_prompts=None, steps=1)
    assert len(read_frames(probe_media(Path("run/samples/step-000001-1.mp4")), 0, 99, (64, 32))[0]) == 22


@pytest.mark.slow
def test_clips_of_different_shapes_train(run_train, mixed_dataset):
    assert "Step 4: saved" in run_train(duration=1.5, steps=4)


@pytest.mark.slow
def test_only_new_changed_or_corrupt_entries_are_encoded(run_train, train_dataset):
    os.environ["H3_CACHE"] = str(Path("cache").absolute())
    Path("cache").mkdir()
    get_inference_transformer()  # converts the checkpoint in the shared cache
    Path("cache/stores").symlink_to(get_run_directory() / "stores")
    stderr = run_train("first", steps=1)
    assert "captions: 0 of 4" in stderr
    assert "clips: 0 of 4" in stderr
    (train_dataset / "clip2.mp4").touch()
    assert "Encoding" not in run_train("second", steps=1)

    (train_dataset / "clip1.txt").write_text("Another caption.")
    stat = (train_dataset / "clip3.mp4").stat()
    write_video(train_dataset / "clip3.mp4", 22 / 24, width=64, height=32, clicks_at=[0.1])
    os.utime(train_dataset / "clip3.mp4", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    stderr = run_train("third", steps=1)
    assert "captions: 0 of 1" in stderr
    assert "clips: 0 of 1" in stderr
    for path in Path("cache").glob("encoded-*/clip-*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert "clips: 0 of 4" in run_train("fourth", steps=1)
    assert have_equal_weights("third/lora.safetensors", "fourth/lora.safetensors")
