import os
import time
from dataclasses import replace

import pytest

from h3_engine.errors import InputError
from h3_studio.api.uploads import check_uploads, make_file_data, open_file_store
from h3_studio.service.storage import FileStore, get_latents_path
from tests.support.servers import wait_until


def write_entry(root, name, age_seconds=0, content=bytes(10)):
    path = root / name / "file.mp4"
    path.parent.mkdir()
    path.write_bytes(content)
    for each_path in (path, path.parent):
        os.utime(each_path, (time.time() - age_seconds,) * 2)
    return path


def test_expired_entries_are_evicted_unless_used(tmp_path):
    store = FileStore(tmp_path, 100, 2**30)
    expired, used = write_entry(tmp_path, "expired", 200), write_entry(tmp_path, "used", 200)
    recent = write_entry(tmp_path, "recent", 50)
    assert check_uploads(store, ["text", {"references": [{"file": make_file_data(used)}]}]) == [used]
    store.evict_entries()
    assert set(tmp_path.iterdir()) == {used.parent, recent.parent}
    with pytest.raises(InputError, match=r"^file\.mp4 is no longer on the server"):
        check_uploads(store, make_file_data(expired))


def test_oldest_entries_are_evicted_over_size_limit(tmp_path):
    paths = [write_entry(tmp_path, str(age), age, bytes(10**6)) for age in (20, 30, 40, 50)]
    FileStore(tmp_path, 100, 2_500_000).evict_entries()
    assert [path.exists() for path in paths] == [True, True, False, False]


def test_one_clients_uploads_evict_no_other_share(tmp_path):
    store = FileStore(tmp_path, 100, 4_500_000)
    owners = [("a", "result"), ("b", "result"), ("a", "upload"), *[("b", "upload")] * 4]  # oldest first
    paths = [write_entry(tmp_path, str(index), 90 - index, bytes(10**6)) for index in range(len(owners))]
    for path, owner in zip(paths, owners, strict=True):
        store.set_owner(path.parent, *owner)
    store.evict_entries()
    assert [path.exists() for path in paths] == [True, True, True, False, False, False, True]


def test_latents_are_found_by_content_until_evicted(tmp_path):
    store, clip = FileStore(tmp_path, 100, 2**30), write_entry(tmp_path, "result", content=b"clip")
    latents = get_latents_path(clip)
    latents.parent.mkdir()
    latents.touch()
    store.index_result(clip)
    duplicate = write_entry(tmp_path, "duplicate", content=b"clip")
    assert store.find_latents(duplicate) == latents
    assert store.find_latents(write_entry(tmp_path, "same-size", content=b"CLIP")) is None
    latents.unlink()
    assert store.find_latents(duplicate) is None


def test_server_evicts_only_from_its_own_directory(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    other_app_file = write_entry(tmp_path, "other", 200)
    with open_file_store(replace(settings, keep_seconds=1)) as store:
        store.start_eviction()
        result = write_entry(store.root, "result", 200)
        wait_until(lambda: not result.exists())
    assert list(tmp_path.iterdir()) == [other_app_file.parent]
