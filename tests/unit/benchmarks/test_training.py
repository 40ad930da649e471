from dataclasses import replace

import pytest

from benchmarks import training_int8
from benchmarks.training import main

pytestmark = pytest.mark.slow


def test_peak_memory_grows_with_depth(capsys):
    main(["--objective", "flow", "--canvas", "224x128", "--duration", "1", "--blocks", "2"])
    cells = capsys.readouterr().out.splitlines()[-1].split("|")[3:6]
    one_block, two_blocks, all_blocks = (float(cell.split()[2].replace(",", "")) for cell in cells)
    assert 0 < one_block < two_blocks < all_blocks


def test_full_depth_is_not_extrapolated(capsys):
    main(["--objective", "flow", "--canvas", "32x32", "--duration", "1", "--blocks", "5"])
    assert capsys.readouterr().out.splitlines()[2] == "| Objective | Frames | 5 blocks |"


def test_calculated_memory_falls_with_gpu_count(capsys):
    main(["--calculate", "--objective", "self-forcing"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].startswith("Blocks 38.5 GB")
    gigabytes = [float(line.split("|")[5]) for line in lines[-4:]]
    assert gigabytes == sorted(gigabytes, reverse=True)
    assert gigabytes[0] - gigabytes[3] == pytest.approx(38.5 * (7 / 8 - 2 / 50), abs=1)


def test_int8_comparison_reports_every_section(capsys, monkeypatch):
    monkeypatch.setattr(training_int8, "MINIATURE_CANVAS", (32, 32))
    monkeypatch.setattr(training_int8, "_CONFIG", replace(training_int8._CONFIG, duration=0.9))
    training_int8.main(["--blocks", "2", "--rounds", "1"])
    results = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert float(results["Speed-up"].removesuffix("x")) > 0
    assert float(results["Gradient cosine to bf16 on 22 frames"].partition(";")[0]) > 0.99
    assert "Within 24 GB, a clip" in results
