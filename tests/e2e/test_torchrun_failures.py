"""How a torchrun job ends, with ranks that import no model. This file is also a job's script."""

import os
import signal
from unittest.mock import patch

import pytest

from h3_engine.distributed import env, group, work_queue
from h3_engine.errors import InputError
from tests.support.torchrun import get_failed_exit_code, run_torchrun


def run_rank():
    """Each rank gets one chain. Rank 1 fails in its second item, once rank 0 has started its own second item."""
    started_items = []

    def process_item(index, emit):
        started_items.append(index)
        group.all_gather_object(None)
        if len(started_items) == 1:
            emit(index)
        elif env.get_rank() == 1:
            raise MemoryError("out of memory")
        else:
            signal.pause()  # busy until torchrun ends it

    with group.open_process_group():
        work_queue.run_work_queue([[0, 1], [2, 3]], process_item, print)


def test_rank_failure_stops_job_and_reports_finished_items():
    result = run_torchrun("-m", "tests.e2e.test_torchrun_failures")
    assert (result.returncode, get_failed_exit_code(result), result.stdout) == (1, 1, "0\n2\n")
    assert result.stderr.count("MemoryError: out of memory") == 1


def test_input_error_is_printed_once(tmp_path):
    result = run_torchrun("-m", "h3_studio", "generate", "A fox.", "-o", "a.mp4", "--ref", "gone.png", cwd=tmp_path)
    assert (result.returncode, get_failed_exit_code(result), result.stdout) == (1, 2, "")
    assert [line for line in result.stderr.splitlines() if "h3: " in line] == [
        "h3: --ref 'gone.png' was not found; give the path of a file."
    ]


@pytest.mark.parametrize("name", ["serve", "stream", "convert", "compile", "bench", "deploy"])
def test_single_process_command_is_rejected_under_torchrun(name):
    with patch.dict(os.environ, RANK="0", WORLD_SIZE="2"):
        with env.wrap_command(name):
            assert env.get_world_size() == 1
        os.environ["TORCHELASTIC_RUN_ID"] = "job"
        fails_first = patch.object(env, "_is_first_to_fail", return_value=True)
        with fails_first, pytest.raises(InputError, match=f"run h3 {name} without torchrun"), env.wrap_command(name):
            pass


if __name__ == "__main__":
    run_rank()
