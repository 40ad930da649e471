"""Sharded training on two gloo ranks, compared with one process. The ranks are started once."""

import os
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from h3_studio.cli import main
from h3_train.config import OBJECTIVES
from tests.support import training_ranks
from tests.support.checkpoints import make_environment
from tests.support.measures import compute_relative_error
from tests.support.script import SCRIPT_LAUNCHER
from tests.support.torchrun import run_torchrun
from tests.support.training import (
    TRANSFORMER_CONFIG,
    get_inference_transformer,
    get_small_checkpoint,
    make_base,
    read_losses,
    write_dataset,
)

CONFIG = """version = 1
objective = "diffusion-forcing"
steps = 3
batch = 2
warmup = 0
sample_prompts = ["One.", "Two.", "Three."]
sampling = {steps = 1}
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def environment():
    return make_environment(H3_MODEL_REPO=get_small_checkpoint().directory)


@pytest.fixture(scope="module")
def job(directory, environment):
    for path in write_dataset(directory / "clips", 5).glob("*.txt"):  # captions that no other test has cached
        path.write_text(f"On two ranks: {path.stem}")
    (directory / "run.toml").write_text(CONFIG)
    result = run_torchrun(*SCRIPT_LAUNCHER, "tests.support.training_ranks", directory, env=environment)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def results_by_rank(job, directory):
    return [torch.load(directory / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_gradients_match_one_process(results_by_rank, objective):
    expected = training_ranks.compute_step(objective, make_base())
    first, second = (results[objective] for results in results_by_rank)
    assert first["losses"] == second["losses"] == pytest.approx(expected["losses"], rel=1e-5)
    for name, gradient in expected["gradients"].items():
        assert first["gradients"][name].equal(second["gradients"][name])
        assert compute_relative_error(first["gradients"][name], gradient) < 1e-5


def test_each_rank_stores_half_of_the_block_weights(results_by_rank):
    total_bytes = sum(parameter.nbytes for parameter in get_inference_transformer().blocks.parameters())
    assert [2 * results["local_bytes"] for results in results_by_rank] == [total_bytes] * 2


@pytest.mark.parametrize(
    ("case", "num_passes", "final_count"),
    [("run_student_rollout", 10, 0), ("run_teacher_rollout", 2, 0), ("backpropagate_three_forwards", 12, 1)],
)
def test_at_most_two_blocks_are_unsharded(results_by_rank, case, num_passes, final_count):
    """A backward leaves block 0 unsharded, which the next forward starts with."""
    for results in results_by_rank:
        assert results[case]["counts"] == [1, *[2] * (TRANSFORMER_CONFIG["num_layers"] - 1)] * num_passes
        assert results[case]["final_count"] == final_count
        assert results["max_count_in_steps"] == 2


def test_repeated_recomputation_gives_correct_gradients(results_by_rank):
    expected = training_ranks.backpropagate_three_forwards(get_inference_transformer())
    for results in results_by_rank:
        assert compute_relative_error(results["backpropagate_three_forwards"]["result"], expected) < 1e-5


def test_only_rank_zero_prints(job, directory):
    assert job.stdout == f"{directory / 'sharded' / 'lora.safetensors'}\n"
    assert job.stderr.count("Step 3: saved") == 1
    assert "Encoding captions" in job.stderr


def test_output_files_match_one_process(job, directory, environment):
    sharded, single = directory / "sharded", directory / "single"
    with patch.dict(os.environ, environment, clear=True):
        assert main(["train", f"{directory}/clips", "-o", str(single), f"--config={directory}/run.toml"]) == 0
    sharded_paths, single_paths = ({path.relative_to(run) for path in run.rglob("*")} for run in (sharded, single))
    assert sharded_paths == single_paths
    assert len(list(sharded.glob("samples/*.mp4"))) == 6
    assert read_losses(sharded) == [pytest.approx(record, rel=1e-4) for record in read_losses(single)]
    actual, expected = (load_file(run / "lora.safetensors") for run in (sharded, single))
    assert all(compute_relative_error(actual[key], expected[key]) < 1e-2 for key in expected)
