"""Sources for conversion tests: the random miniature as a local directory and as a Hub repo, with an empty cache."""

import shutil
from unittest.mock import patch

import pytest


@pytest.fixture(scope="session", autouse=True)
def disable_fsync():
    """A conversion syncs 70 files, which only a power failure could observe."""
    with patch("os.fsync", lambda descriptor: None):
        yield


@pytest.fixture
def report_every_file(monkeypatch):
    """Make conversion report progress after each store file, so that a callback can count or interrupt them."""
    monkeypatch.setattr("h3_engine.weights.conversion.execution.PROGRESS_INTERVAL_SECONDS", 0)


@pytest.fixture
def source_directory(tmp_path):
    """A copy of the checkpoint that the test may modify."""
    from tests.support.checkpoints import get_miniature_directory

    return shutil.copytree(get_miniature_directory(), tmp_path / "source")


@pytest.fixture
def local_source_settings(tmp_path, source_directory):
    from tests.support.checkpoints import make_settings

    return make_settings(tmp_path / "cache", model_repo=source_directory)


@pytest.fixture
def hub_source_settings(tmp_path, hub):
    from tests.support.checkpoints import get_miniature_directory, make_settings

    hub.add_repo("owner/h3", get_miniature_directory())
    return make_settings(tmp_path / "cache", model_repo="owner/h3")
