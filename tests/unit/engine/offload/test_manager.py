import threading
from itertools import count

import pytest
import torch

from tests.support.offload_checks import OffloadChecks, OffloadHarness

CPU = torch.device("cpu")


class TestOffloadOnCpu(OffloadChecks):
    device = CPU


def test_block_runs_while_later_blocks_are_copied():
    harness, first_block_ran, wait_results = OffloadHarness(CPU, 30), threading.Event(), []
    copy_tensors = harness.manager.copier._copy_tensors

    def copy_after_first_block(transfer):
        wait_results.append(len(wait_results) < 2 or first_block_ran.wait(10))  # OUTER and block 0 do not wait
        copy_tensors(transfer)

    harness.manager.copier._copy_tensors = copy_after_first_block
    harness.weights.components["a"].blocks[0].register_forward_hook(lambda *_: first_block_ran.set())
    harness.run_component("a")
    assert wait_results == [True] * 11


@pytest.mark.parametrize("failing_index", [0, 4])
def test_failed_copy_raises_and_is_retried(failing_index):
    harness, transfer_indices = OffloadHarness(CPU, 30), count()
    copy_tensors = harness.manager.copier._copy_tensors

    def copy_or_fail(transfer):
        if next(transfer_indices) == failing_index:
            raise OSError("unreadable")
        copy_tensors(transfer)

    harness.manager.copier._copy_tensors = copy_or_fail
    with pytest.raises(OSError, match="unreadable"):
        harness.run_component("a")
    harness.run_component("a")
