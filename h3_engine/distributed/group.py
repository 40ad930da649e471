"""The process group of a torchrun job. With a world size of 1, every function here runs locally.

    with open_process_group():  # "cuda" now means this rank's GPU
        seed = broadcast_object(sample_seed)

torchrun stops all ranks when one fails or is killed. A rank that hangs fails the job after `COLLECTIVE_TIMEOUT`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from h3_engine.distributed.env import get_local_rank, get_rank, get_world_size, report_first_error
from h3_engine.errors import GenerationError, InputError

COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # of collectives on tensors
_NO_TIMEOUT = timedelta(days=365)

# A gloo group without a timeout, for collectives that wait on work of any length. Like torch.distributed's default
# group, it belongs to the process.
_cpu_group: Any = None


@contextmanager
def open_process_group() -> Iterator[None]:
    """Initialize the default group: nccl for this rank's GPU, gloo for the CPU. May be nested.

    Only the first failing rank raises its exception; see `report_first_error`.
    """
    global _cpu_group
    if get_world_size() == 1 or _cpu_group is not None:
        yield
        return
    succeeded = False
    try:
        with report_first_error():
            gpu = _select_gpu()
            dist.init_process_group("cpu:gloo,cuda:nccl" if gpu else "gloo", timeout=COLLECTIVE_TIMEOUT, device_id=gpu)
            _cpu_group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
            yield
            all_gather_object(None)  # a barrier: no rank may disconnect while another is still receiving
            succeeded = True
    finally:
        _cpu_group = None
        # After a failure, destroying an nccl group would block on collectives that never complete.
        if dist.is_initialized() and (succeeded or not torch.cuda.is_available()):
            dist.destroy_process_group()


def _select_gpu() -> torch.device | None:
    if not torch.cuda.is_available():
        return None
    if get_local_rank() >= (num_gpus := torch.cuda.device_count()):
        raise InputError(f"There are more ranks than GPUs; give torchrun --nproc-per-node {num_gpus} at most.")
    torch.cuda.set_device(get_local_rank())  # applies to the calling thread only
    return torch.device("cuda", get_local_rank())


@contextmanager
def translate_collective_errors() -> Iterator[None]:
    """Wrap calls of torch.distributed, whose traceback would point at a surviving rank and not at the cause."""
    try:
        yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0][:300]
        raise GenerationError(
            f"Rank {get_rank()} lost its connection to another rank, which may have been killed: {reason}"
        ) from error


def broadcast_object[T](compute: Callable[[], T]) -> T:
    """Call `compute` on rank 0, with no timeout, and return its picklable result on every rank."""
    result: list[Any] = [compute() if get_rank() == 0 else None]
    if get_world_size() > 1:
        with translate_collective_errors():
            dist.broadcast_object_list(result, src=0, group=_cpu_group)
    return result[0]


def all_gather_object[T](value: T) -> list[T]:
    """Return every rank's `value` in rank order, waiting for the slowest rank with no timeout."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        with translate_collective_errors():
            dist.all_gather_object(values, value, group=_cpu_group)
    return values
