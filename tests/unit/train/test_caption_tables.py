"""Captions from metadata tables, and the trigger's placeholder."""

from pathlib import Path

import pytest

from h3_engine.errors import InputError
from h3_train.config import get_default_config
from h3_train.dataset_files import find_dataset_files


@pytest.fixture
def find_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    Path("photos/a.png").touch()

    def find_with_rows(*rows):
        Path("photos/metadata.csv").write_text("\n".join(["file_name,text", *rows]))
        return find_dataset_files(Path("photos"), get_default_config("flow"))

    return find_with_rows


@pytest.mark.parametrize("name", ["a.png", "../photos/a.png", "{}/photos/a.png"])
def test_table_names_file_by_any_path(find_files, tmp_path, name):
    (file,), unused_names = find_files(f"{name.format(tmp_path)},A fox.", "gone.png,A hare.")
    assert (file.read_caption(None), unused_names) == ("A fox.", ["gone.png"])


def test_conflicting_rows_are_rejected(find_files):
    with pytest.raises(InputError, match=r"gives a\.png a second, different caption"):
        find_files("a.png,A fox.", "./a.png,A hare.")


def test_placeholder_needs_trigger(find_files):
    (file,), _ = find_files("a.png,[trigger] runs.")
    assert file.read_caption("ohwx") == "ohwx runs."
    with pytest.raises(InputError, match="give --trigger"):
        file.read_caption(None)
