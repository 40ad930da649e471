import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from h3_engine.utils.atomic_files import (
    create_directory_once,
    read_checked_json,
    remove_abandoned_temp_directories,
    reserve_temp_path,
    write_atomically,
    write_checked_json,
)
from tests.support.disk import zero_second_half


def test_directory_is_created_once_and_never_partial(tmp_path):
    directory, existed_during_write = tmp_path / "result", []

    def write_and_fail(temp_directory):
        (temp_directory / "partial").touch()
        raise KeyboardInterrupt

    def write_file(temp_directory):
        existed_during_write.append(directory.exists())
        (temp_directory / "complete").write_bytes(bytes(2**22))

    def create_and_list(_):
        return [path.name for path in create_directory_once(directory, write_file).glob("[!.]*")]

    with pytest.raises(KeyboardInterrupt):
        create_directory_once(directory, write_and_fail)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(create_and_list, range(4))) == [["complete"]] * 4
    assert existed_during_write == [False]


def test_failed_write_keeps_previous_file(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("previous")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temp_path:
        temp_path.write_text("partial")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


def test_missing_parent_raises_without_create_parents(tmp_path):
    with pytest.raises(FileNotFoundError), write_atomically(tmp_path / "missing/file", create_parents=False):
        pytest.fail("the block must not run")


def test_damaged_directory_is_written_again_and_keeps_later_files(tmp_path):
    def write_file(temp_directory):
        (temp_directory / "config").write_text("original")

    directory = create_directory_once(tmp_path / "entry", write_file)
    (directory / "weights").touch()
    zero_second_half(directory / "config", keep_mtime=True)
    assert (create_directory_once(directory, write_file) / "config").read_text() == "original"
    assert (directory / "weights").exists()
    create_directory_once(directory, lambda _: pytest.fail("an intact directory was written again"))


def test_changed_digit_in_checked_json_is_detected(tmp_path):
    write_checked_json(path := tmp_path / "a.json", {"rate": 0.125})
    assert read_checked_json(path) == {"rate": 0.125}
    path.write_text(path.read_text().replace("0.125", "0.725"))
    with pytest.raises(ValueError, match="checksum"):
        read_checked_json(path)


def test_only_abandoned_temp_directories_are_removed(tmp_path):
    (unrelated := tmp_path / ".notes.partial").mkdir()
    with reserve_temp_path(tmp_path / "a.mp4") as temp_path:
        shutil.copytree(temp_path.parent, tmp_path / ".b.mp4.killed.partial")  # a copy has no lock
        remove_abandoned_temp_directories(tmp_path)
        assert set(tmp_path.iterdir()) == {unrelated, temp_path.parent}
