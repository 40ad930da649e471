"""Wall-clock timers for pipeline stages and for comparing implementations."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch


@contextmanager
def time_stage(stage_seconds: dict[str, float], device: torch.device, stage: str) -> Iterator[None]:
    """Add the body's duration, including the GPU work that it enqueues, to `stage_seconds[stage]`."""
    start_time = time.perf_counter()
    yield
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    stage_seconds[stage] = round(stage_seconds.get(stage, 0) + time.perf_counter() - start_time, 3)


def benchmark_interleaved[Name](
    candidates: Mapping[Name, Callable[[], object]], device: torch.device, rounds: int = 3, min_seconds: float = 0.15
) -> dict[Name, float]:
    """Return the median seconds per call of each candidate.

    The candidates alternate in each round, because sustained load lowers a GPU's clock by up to 10%. A measurement
    repeats its candidate for about `min_seconds`, so that kernel launches overlap as they do in a real forward.
    """

    def measure_call(function: Callable[[], object], num_calls: int) -> float:
        torch.get_device_module(device).synchronize(device)
        start_time = time.perf_counter()
        for _ in range(num_calls):
            function()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start_time) / num_calls

    for function in candidates.values():  # warm-up: compiles and loads the kernels
        function()
    num_calls = {
        name: max(1, round(min_seconds / measure_call(function, 1))) if min_seconds else 1
        for name, function in candidates.items()
    }
    timings = [{name: measure_call(candidates[name], num_calls[name]) for name in candidates} for _ in range(rounds)]
    return {name: statistics.median(timing[name] for timing in timings) for name in candidates}
