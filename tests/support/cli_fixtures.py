"""Fixtures for tests of the `h3` command."""

import os
from unittest.mock import patch

import pytest


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty current directory, with the environment variables that select the random miniature."""
    from tests.support.checkpoints import make_environment

    (directory := tmp_path / "work").mkdir()
    monkeypatch.chdir(directory)
    with patch.dict(os.environ, make_environment(), clear=True):
        yield directory


@pytest.fixture
def empty_cache(working_directory, tmp_path):
    """An H3_CACHE without a weight store. Loading weights would create `stores` in it."""
    from tests.support.checkpoints import make_environment

    os.environ.update(make_environment(tmp_path / "cache"))
    return tmp_path / "cache"
