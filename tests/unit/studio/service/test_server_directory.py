import os
import shutil
import time
from dataclasses import replace

import pytest

from h3_studio.service.server_directory import open_server_directory


@pytest.fixture
def server_settings(settings, tmp_path):
    return replace(settings, cache=tmp_path / "cache", keep_seconds=100)


def write_upload(root, name, age_seconds):
    (root / name).mkdir(parents=True)
    (path := root / name / "photo.png").touch()
    for each_path in (path, path.parent, root):
        os.utime(each_path, (time.time() - age_seconds,) * 2)
    return path


def test_restarted_server_finds_its_files(server_settings, tmp_path):
    with open_server_directory(server_settings, "7860", None) as first:
        first.database_path.write_bytes(b"jobs")
        with open_server_directory(server_settings, "7860", None) as concurrent:
            assert concurrent.database_path != first.database_path
    with open_server_directory(server_settings, "7860", tmp_path / "other") as second:
        assert (second.file_root, second.database_path) == (first.file_root, first.database_path)
        second.database_path.unlink()
    assert not list((server_settings.cache / "servers").iterdir())


def test_only_expired_files_of_dead_servers_are_removed(server_settings, tmp_path):
    with open_server_directory(server_settings, "dead", None) as dead:
        dead.database_path.write_bytes(b"jobs")
    os.utime(dead.database_path, (0, 0))
    recent = write_upload(tmp_path / "h3-studio-recent", "a", 50)
    removed = [write_upload(root, "b", 200) for root in (recent.parents[1], tmp_path / "h3-studio-old", dead.file_root)]
    unrelated = write_upload(tmp_path / "gradio", "a", 200)
    with (
        open_server_directory(server_settings, None, tmp_path) as running,
        open_server_directory(server_settings, "new", tmp_path) as new,
    ):
        in_use = write_upload(running.file_root, "a", 200)
        new.remove_abandoned_files()
        assert all(path.exists() for path in (recent, unrelated, in_use))
    assert not any(path.exists() for path in (*removed, tmp_path / "h3-studio-old", dead.database_path.parent))


def test_unwritable_cache_gives_temporary_directory(server_settings, tmp_path, caplog):
    shutil.copy(__file__, server_settings.cache)  # unlike permissions, a file in its place also stops root
    with open_server_directory(server_settings, "7860", tmp_path) as directory:
        assert (directory.database_path, directory.file_root.parent) == (None, tmp_path)
    assert "will not survive a restart" in caplog.text
