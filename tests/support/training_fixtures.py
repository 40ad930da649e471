"""Fixtures that run `h3 train` in process."""

import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest


@pytest.fixture
def train_dataset(tmp_path, monkeypatch):
    """Return `clips`, a dataset in `tmp_path`, which becomes the current directory. Select the small checkpoint."""
    from tests.support.cache import build_once
    from tests.support.checkpoints import make_environment
    from tests.support.training import get_small_checkpoint, write_dataset

    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ, make_environment(H3_MODEL_REPO=get_small_checkpoint().directory), clear=True):
        yield shutil.copytree(build_once("train-dataset", write_dataset), Path("clips"))


@pytest.fixture
def run_train(train_dataset, capsys):
    """Return a function that runs `h3 train` with the given config values, checks the exit code and returns stderr."""
    from h3_studio.cli import main
    from tests.support.training import TRAIN_ARGUMENTS, write_config

    def run_command(output="run", *arguments, exit_code=0, **config_values):
        write_config(**config_values)
        assert main([*TRAIN_ARGUMENTS, output, *arguments]) == exit_code, capsys.readouterr().err
        return capsys.readouterr().err

    return run_command
