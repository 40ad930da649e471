"""`h3 bench` on the miniature's compiled package."""

import json
import shutil

import av
import numpy as np
import pytest

import h3_aoti
import h3_core
from benchmarks import accuracy, cold_start
from h3_studio.cli import main
from tests.support.checkpoints import make_environment, make_settings
from tests.support.package_fixtures import copy_miniature_package, get_miniature_build

pytestmark = pytest.mark.usefixtures("isolated_inference")


@pytest.fixture
def compiled_model():
    return h3_core.load(make_settings(get_miniature_build(), quant="int8"))


def test_all_sections_report_results(stock_package, tmp_path, monkeypatch, capsys):
    copy_miniature_package(tmp_path / "cache")
    for name, value in make_environment(tmp_path / "cache", H3_QUANT="int8").items():
        monkeypatch.setenv(name, value)
    # The baseline's block is still exported, but its C++ build is the shared one.
    monkeypatch.setattr(h3_aoti, "compile_and_save", lambda _, path: shutil.copytree(stock_package, path / "package"))
    assert main(["bench", "-o", str(tmp_path / "bench.json"), "--chart", str(tmp_path / "chart.svg")]) == 0
    output, results = capsys.readouterr().out, json.loads((tmp_path / "bench.json").read_text())

    assert {request["task"] for request in results["requests"]} == {"t2va", "fl2va", "ref2va"}
    assert all(request["compiled"] for request in results["requests"])
    assert min(request["seconds"] for request in results["requests"]) > 0
    assert set(results["blocks"][0]["ms"]) >= {"baseline", "dense", "sparse", "sparse_lora"}
    assert results["autoencoder"]["decode"]["psnr"] > 45
    assert results["autoencoder"]["encode_video"]["error"] < 0.01
    assert f"{results['blocks'][0]['ms']['baseline']:.1f}" in output
    assert "Prompt to mp4" in output
    assert "instant to mp4" in output
    assert "quality with the step cache" in output
    (stream,) = results["streams"]
    assert stream["compiled"]
    assert stream["baseline"]["passes"] > 0
    assert f"{stream['chunk']:.3f}" in output
    assert "ours, sparse" in (tmp_path / "chart.svg").read_text()


def test_verify_orders_precisions_by_error(compiled_model):
    results = {result["setting"]: result for result in accuracy.measure_errors(compiled_model)}
    for modality in ("video", "audio"):
        errors = [results[f"{precision}, dense attention"][modality] for precision in ("int8", "fp8", "nvfp4")]
        assert 0 < errors[0] < errors[1] < errors[2]
    assert results["int8, sparse attention"]["video"] > results["int8, dense attention"]["video"]
    assert results["int8 video decoder"]["dB from fp16"] > 45
    assert results["int8 text encoder"]["embeddings"] > 0
    frame_errors = results["int8, sparse attention"]["frames"]
    assert min(frame_errors) < results["int8, sparse attention"]["video"] < max(frame_errors)


def test_verify_writes_two_clips_side_by_side(compiled_model, tmp_path, monkeypatch):
    monkeypatch.setattr(accuracy, "NUM_STEPS", 1)
    accuracy.write_comparison_clip(compiled_model, path := tmp_path / "verify.mp4")
    with av.open(path) as container:
        left, right = np.split(next(container.decode(video=0)).to_ndarray(format="gray").astype(float), 2, axis=1)
    assert left.shape == (128, 224)
    assert 0 < np.abs(left - right).mean() < left.std() / 4


def test_weight_copy_compares_cold_and_warm(compiled_model, tmp_path):
    """`h3 bench` runs this section only on a GPU."""
    case = cold_start.RequestCase("tiny", "64x64", 2, 1, keyframes=("first_frame",))
    result = cold_start.measure_weight_copy(compiled_model, case, tmp_path)
    assert result["cold"]["sample"] > 0
    assert result["warm"].keys() == result["cold"].keys()
