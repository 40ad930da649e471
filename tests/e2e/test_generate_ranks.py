"""`h3 generate` under torchrun with two gloo ranks, compared with the same command in one process."""

import json
import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from safetensors.numpy import load_file

from benchmarks.synthetic_media import write_noise_image, write_noise_video
from h3_engine.media.mp4_metadata import read_settings
from tests.support.checkpoints import make_environment
from tests.support.generate_ranks import CASES, run_case, run_generate
from tests.support.lora_files import sample_pairs, write_plain_lora
from tests.support.measures import compute_relative_error
from tests.support.script import SCRIPT_LAUNCHER
from tests.support.torchrun import run_torchrun

PRESETS = 'version = 1\n[sparse.fl2va]\nsteps = 2\nattention = "sparse"\nsampler = "renoise"'
TINY_REQUEST = {"prompt": "A fox.", "steps": 1, "duration": 2, "canvas": "32x32"}
BATCH_LINES = [
    TINY_REQUEST | {"output": "0.mp4", "seed": 0},
    TINY_REQUEST | {"output": "1.mp4", "seed": 1, "extend": "0.mp4"},
    TINY_REQUEST | {"output": "invalid.mp4", "first_frame": "missing.png"},
    TINY_REQUEST | {"output": "2.mp4", "seed": 2, "variations": 2},
    {"prompt": "No output."},
]
SILENT_RESULT = {"exit_code": 0, "reports": [], "stderr": ""}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The finished torchrun job: its process result, each rank's results, and its output directory."""
    root = tmp_path_factory.mktemp("ranks")
    write_noise_image(root / "a.png", 64, 32)
    write_noise_video(root / "a.mp4", 32, 32, num_frames=56, with_audio=True)
    write_plain_lora(root / "a.safetensors", sample_pairs())
    (root / "presets.toml").write_text(PRESETS)
    directory, baseline_directory = root / "parallel", root / "baseline"
    for path in (directory, baseline_directory):
        path.mkdir()
        (path / "batch.jsonl").write_text("\n".join(map(json.dumps, BATCH_LINES)))
    environment = make_environment(H3_PRESETS=root / "presets.toml")
    process = run_torchrun(*SCRIPT_LAUNCHER, "tests.support.generate_ranks", directory, env=environment)
    assert (root / "rank-0.json").exists(), process.stderr[-5000:]
    ranks = [json.loads((root / f"rank-{rank}.json").read_text()) for rank in range(2)]
    with patch.dict(os.environ, environment, clear=True):
        yield SimpleNamespace(process=process, ranks=ranks, directory=directory, baseline_directory=baseline_directory)


def get_reproducible_fields(result):
    ignored_keys = ("seconds", "stage_seconds", "ranks")
    return [{key: value for key, value in report.items() if key not in ignored_keys} for report in result["reports"]]


@pytest.mark.parametrize("name", CASES)
def test_latents_and_report_match_single_process(job, name):
    actual = job.ranks[0][name]
    assert (actual["exit_code"], actual["stderr"]) == (0, "")
    assert SILENT_RESULT.items() <= job.ranks[1][name].items()
    expected = run_case(name, job.baseline_directory, f"--seed {actual['reports'][0]['seed']}")
    assert get_reproducible_fields(actual) == get_reproducible_fields(expected)
    for report in actual["reports"]:
        assert report["ranks"] == 2
        assert ("int8" in name) == any("sparse attention" in line for line in report["approximations"])
        actual_latents, expected_latents = (
            load_file((directory / report["output"]).with_suffix(".latents"))
            for directory in (job.directory, job.baseline_directory)
        )
        for modality in ("video", "audio"):
            assert compute_relative_error(actual_latents[modality], expected_latents[modality]) < 1e-5


def test_tokens_are_split_evenly(job):
    names = ("unseeded", "keyframes", "retake")
    seq_lens = [job.ranks[0][name]["reports"][0]["rows"] for name in names]
    shard_sizes = [job.ranks[0][name]["token_counts"] + job.ranks[1][name]["token_counts"] for name in names]
    assert shard_sizes == [[seq_len - seq_len // 2, seq_len // 2] for seq_len in seq_lens]
    assert {seq_len % 2 for seq_len in seq_lens} == {0, 1}


@pytest.mark.parametrize("rank", [0, 1])
def test_head_count_need_not_be_divisible(job, rank):
    assert job.ranks[rank]["uneven_attention_matches"]


def test_parallel_decoding_matches_single_process(job):
    assert len(job.ranks[0]["decoding_errors"]) == 3
    assert all(error < 1e-5 for error in job.ranks[0]["decoding_errors"])
    assert job.ranks[1]["decoding_errors"] == []


def test_dry_run_prints_once(job):
    assert [len(results["dry_run"]["reports"]) for results in job.ranks] == [1, 0]


def test_package_is_reported_as_unused(job):
    (report,) = job.ranks[0]["package"]["reports"]
    assert not report["compiled"]
    assert "cannot hold the exchange" in report["warnings"][-1]


def test_batch_matches_single_process(job):
    expected = run_generate("--batch batch.jsonl", job.baseline_directory)
    actual, secondary = (results["batch"] for results in job.ranks)
    assert actual["exit_code"] == expected["exit_code"] == 2
    assert actual["stderr"] == expected["stderr"]
    assert get_reproducible_fields(actual) == get_reproducible_fields(expected)
    assert SILENT_RESULT.items() <= secondary.items()
    assert actual["forward_count"] + secondary["forward_count"] == 4
    for name in ("0.mp4", "1.mp4", "2.mp4", "2-2.mp4"):
        assert read_settings(job.directory / name) == read_settings(job.baseline_directory / name)


def test_killed_rank_fails_job_and_keeps_finished_window(job):
    assert job.process.returncode == 1
    assert "SIGKILL" in job.process.stderr
    assert job.process.stderr.count("h3: Rank 0 lost its connection") == 1
    report = json.loads(job.process.stdout)
    assert (report["windows"], report["complete"]) == (1, False)
    assert read_settings(job.directory / "killed.mp4")["seed"] == report["seed"]
    assert not list(job.directory.glob(".*"))
