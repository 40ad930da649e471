import json

import pytest

from h3_studio.cli import main
from tests.support.checkpoints import make_environment


@pytest.mark.slow
def test_quick_mode_builds_no_package(isolated_inference, tmp_path, monkeypatch, capsys):
    for name, value in make_environment(tmp_path, H3_QUANT="int8").items():
        monkeypatch.setenv(name, value)
    assert main(["bench", "--quick", "--only", "blocks", "requests", "streams", "-o", str(tmp_path / "out.json")]) == 0
    output, results = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())
    assert not list(tmp_path.rglob("*.pt2"))
    assert set(results["blocks"][0]["ms"]) == {"dense", "sparse", "sparse_lora"}
    assert [request["compiled"] for request in results["requests"]] == [False, False]
    assert "uncompiled" in output
    assert f"{results['streams'][0]['chunk']:.3f}" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--quick", "--only", "baseline"], "--quick cannot run the section baseline"),
        (["--quick", "--chart", "chart.svg"], "--quick does not run"),
        (["-o", "missing/bench.json"], "bench.json cannot be written"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
