import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.cache import REPO_ROOT
from tests.support.training import TRAIN_ARGUMENTS, have_equal_weights, read_losses, write_config


def test_killed_run_resumes_to_the_same_weights(run_train):
    values = {"objective": "self-forcing", "canvas": "32x32", "critic_steps": 2, "save_every": 3, "warmup": 5}
    write_config(**values, steps=1000)
    command = [sys.executable, "-m", "h3_studio", *TRAIN_ARGUMENTS, "killed"]
    environment = os.environ | {"PYTHONPATH": str(REPO_ROOT)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Step 6 of 1000") for line in process.stderr)  # just before a save
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    with Path("killed/losses.jsonl").open("a") as file:
        file.write('{"version": 1, "st')

    saved_step = torch.load("killed/state.pt")["step"]
    assert f"Resuming from step {saved_step}." in run_train("killed", **values, steps=saved_step + 5)
    run_train("uninterrupted", **values, steps=saved_step + 5)
    assert have_equal_weights("killed/lora.safetensors", "uninterrupted/lora.safetensors")
    assert read_losses("killed") == read_losses("uninterrupted")
    assert {path.name for path in Path("killed").iterdir()} == {path.name for path in Path("uninterrupted").iterdir()}
    assert not have_equal_weights("killed/lora.safetensors", "killed/lora-000003.safetensors")
