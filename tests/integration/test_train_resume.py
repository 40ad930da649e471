"""h3 train on an existing run directory: resuming, rejecting, and keeping the last save after a failure."""

import resource
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from filelock import FileLock

from h3_train.encoding_cache import EncodingCache
from h3_train.trainer import Trainer

pytestmark = pytest.mark.slow


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_finished_run_is_not_modified(run_train):
    run_train()
    files = read_files("run")
    assert "already at step 2" in run_train()
    assert "run is at step 2" in run_train(steps=1, exit_code=2)
    assert read_files("run") == files


def test_changed_config_is_rejected(run_train):
    run_train()
    files = read_files("run")
    assert "learning_rate was 0.0001 and is 0.5." in run_train(learning_rate=0.5, exit_code=2)
    stderr = run_train(steps=4, seed=1, sampling="steps = 2\nvideo_shift = 5", exit_code=2)
    assert "seed was 0 and is 1; sampling.video_shift was 12.0 and is 5.0." in stderr
    assert "start has other weights" in run_train(start="run/lora.safetensors", exit_code=2)
    assert read_files("run") == files


def test_changed_dataset_is_rejected(run_train, train_dataset):
    run_train()
    files = read_files("run")
    (train_dataset / "clip1.txt").write_text("Another caption.")
    shutil.copy(train_dataset / "clip3.mp4", train_dataset / "clip2.mp4")
    for suffix in (".mp4", ".txt"):
        (train_dataset / f"clip0{suffix}").rename(train_dataset / f"new{suffix}")
    stderr = run_train(steps=4, exit_code=2)
    assert "added (new.mp4); clips were removed (clip0.mp4); " in stderr
    assert "captions changed (clip1.mp4, clip2.mp4)" in stderr
    assert read_files("run") == files


@pytest.mark.parametrize(("output", "message"), [("clips", "not a training run's"), ("run.toml", "cannot be used")])
def test_unrelated_output_path_is_rejected(run_train, output, message):
    assert message in run_train(output, exit_code=2)


def test_locked_directory_is_rejected(run_train):
    run_train(held_out=0)
    with FileLock("run/.lock"):
        assert "Another process is training in run" in run_train(steps=3, held_out=0, exit_code=2)


def test_truncated_state_is_rejected(run_train):
    run_train(held_out=0)
    Path("run/state.pt").write_bytes(Path("run/state.pt").read_bytes()[:5000])
    assert "state.pt in run is corrupt" in run_train(steps=3, held_out=0, exit_code=2)


def test_other_manifest_version_is_rejected(run_train):
    Path("run").mkdir()
    Path("run/run.json").write_text('{"version": 2}')
    assert "run.json in run has a version other than 1" in run_train(exit_code=2)


def test_weights_without_a_state_are_not_overwritten(run_train):
    run_train(save_every=1, held_out=0)
    Path("run/state.pt").unlink()
    assert "run has no state.pt" in run_train(steps=4, held_out=0, exit_code=2)
    Path("run/lora-000002.safetensors").unlink()
    run_train("run", "--dry-run", held_out=0)  # a kill during the first save leaves these files
    Path("run/lora-000001.safetensors").unlink()
    assert "run has no state.pt" in run_train(steps=4, held_out=0, exit_code=2)


def test_keyboard_interrupt_explains_how_to_resume(run_train):
    with patch.object(Trainer, "train_step", side_effect=KeyboardInterrupt):
        assert run_train(held_out=0, exit_code=130).endswith("The same command resumes from the last save.\n")


def test_non_finite_loss_keeps_the_last_save(run_train, monkeypatch):
    run_train(held_out=0)
    files, load_example = read_files("run"), EncodingCache.load_example

    def load_overflowing_example(cache, clip):
        example = load_example(cache, clip)
        return replace(example, latents=(example.latents[0] * 1e30, example.latents[1]))

    monkeypatch.setattr(EncodingCache, "load_example", load_overflowing_example)
    stderr = run_train(steps=4, held_out=0, exit_code=1)
    assert "stopped at step 3, where the loss or its gradient is not finite. lora-000002.safetensors in run" in stderr
    assert read_files("run") == files


def test_failed_save_keeps_the_previous_state(run_train):
    run_train()
    state, limits = Path("run/state.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(state) * 3 // 4, limits[1]))  # enough for a LoRA file
    try:
        stderr = run_train(steps=3, exit_code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "The disk is full" in stderr
    assert Path("run/state.pt").read_bytes() == state
    assert "Resuming from step 2." in run_train(steps=3)
