"""Error metrics, and measurements of resources that do not depend on what earlier tests left in the process."""

import threading
import time
import timeit
import tracemalloc
from contextlib import contextmanager
from unittest.mock import patch

import torch


def compute_relative_error(actual, expected):
    """Return the L2 norm of the difference, relative to that of `expected`."""
    actual, expected = (torch.as_tensor(x).cpu().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def measure_cpu_seconds(function):
    """Count only this thread. `timeit` disables the garbage collector, whose full pass can take over a second."""
    return timeit.timeit(function, timer=time.thread_time, number=1)


def measure_peak_bytes(function):
    """Return the lowest peak of three calls, since tracemalloc also counts imports and other threads' buffers."""
    peaks = []
    for _ in range(3):
        tracemalloc.start()  # NumPy reports its arrays to tracemalloc
        try:
            function()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)


@contextmanager
def assert_threads_end():
    """Fail if a thread that the block starts, directly or through another thread, is still alive after it."""
    threads, start_thread = [threading.current_thread()], threading.Thread.start

    def record_and_start(thread):
        if threading.current_thread() in threads:
            threads.append(thread)
        start_thread(thread)

    with patch.object(threading.Thread, "start", record_and_start):
        yield
    assert not [thread for thread in threads[1:] if thread.is_alive()]
