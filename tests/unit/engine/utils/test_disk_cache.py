import os
import time

import pytest

from h3_engine.utils.disk_cache import delete_entry, evict_entries


@pytest.fixture
def root(tmp_path):
    """Three 100-byte entries, named by their age in seconds."""
    for age in (3000, 2000, 1000):
        (tmp_path / str(age)).write_bytes(bytes(100))
        os.utime(tmp_path / str(age), (time.time() - age,) * 2)
    return tmp_path


@pytest.mark.parametrize(
    ("limits", "expected_names", "expected_result"),
    [
        ({}, {"1000", "2000", "3000"}, True),
        ({"max_bytes": 299}, {"1000", "2000"}, True),
        ({"max_entries": 1}, {"1000"}, True),
        ({"max_age_seconds": 1500}, {"1000"}, True),
        ({"max_bytes": 0, "min_age_seconds": 2500}, {"1000", "2000"}, False),
        ({"max_bytes": 200, "delete": lambda path: path.name != "3000" and delete_entry(path)}, {"1000", "3000"}, True),
    ],
)
def test_eviction_follows_limits(root, limits, expected_names, expected_result):
    assert evict_entries(root, **{"max_bytes": 300, "min_age_seconds": 0} | limits) == expected_result
    assert {path.name for path in root.iterdir()} == expected_names
