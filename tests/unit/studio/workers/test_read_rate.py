import itertools
from types import SimpleNamespace

from h3_studio.workers import read_rate
from h3_studio.workers.read_rate import measure_read_rate


def test_slow_disk_is_measured_within_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(read_rate, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(read_rate, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    for name, size in (("block", 5000), ("basis", 10)):
        (tmp_path / name).write_bytes(bytes(size))
    assert measure_read_rate([tmp_path / "basis"]) is None
    assert measure_read_rate(list(tmp_path.iterdir())) == 6000 / 7  # six reads, and one more tick of the clock
