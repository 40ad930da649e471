import shutil

import pytest

from h3_engine.errors import InputError
from h3_studio.deploy.bundle import collect_product_files
from tests.support.deployment import get_shared_checkout


@pytest.fixture
def checkout(tmp_path):
    """A checkout with untracked files, hidden files and a symlink added."""
    root = shutil.copytree(get_shared_checkout(), tmp_path / "checkout")
    (tmp_path / "private.txt").write_text("secret")
    (root / "h3_studio" / "link.txt").symlink_to(tmp_path / "private.txt")
    for name in (".env", "notes.txt", "h3_studio/.env", "h3_studio/keys.json", "h3_studio/untracked.py"):
        (root / name).write_text("secret")
    return root


@pytest.mark.slow
def test_untracked_files_are_excluded_and_reported(checkout, capsys):
    assert collect_product_files(checkout) == collect_product_files(get_shared_checkout())
    assert "h3_studio/untracked.py" in capsys.readouterr().err


def test_only_allowed_file_types_are_collected_without_git(checkout):
    shutil.rmtree(checkout / ".git")
    tracked_files = collect_product_files(get_shared_checkout())
    assert collect_product_files(checkout).keys() ^ tracked_files.keys() == {"h3_studio/untracked.py"}


def test_file_with_token_is_rejected(checkout):
    shutil.rmtree(checkout / ".git")
    (checkout / "h3_studio" / "untracked.py").write_text(f"TOKEN = 'hf_{'a' * 34}'")
    with pytest.raises(InputError, match=r"untracked\.py contains what looks like"):
        collect_product_files(checkout)
