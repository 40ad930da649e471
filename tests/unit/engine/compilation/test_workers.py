from types import SimpleNamespace

import pytest

from h3_engine.compilation.workers import get_max_build_workers


@pytest.mark.parametrize(("num_cores", "available_gb", "expected"), [(16, 128, 8), (16, 13, 2), (2, 128, 1), (1, 1, 1)])
def test_workers_bounded_by_cores_and_memory(monkeypatch, num_cores, available_gb, expected):
    monkeypatch.setattr("torch.get_num_threads", lambda: num_cores)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=available_gb * 2**30))
    assert get_max_build_workers() == expected
