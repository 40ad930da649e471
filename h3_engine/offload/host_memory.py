"""The host's page cache, which holds the memory-mapped weights."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from torch import Tensor

_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MADV_HUGEPAGE = 14
_MADV_PAGEOUT = 21  # Linux 5.4; unlike MADV_DONTNEED it never discards data


def get_host_memory_bytes() -> int:
    """Return the size of the host's memory, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # "max" means no limit
            limits.append(int(Path(path).read_text()))
    return min(limits)


def request_huge_pages(tensor: Tensor) -> None:
    """Ask Linux to read and map a contiguous, memory-mapped `tensor` in units of 2 MB.

    With 4 KB pages, the page faults and `release_pages` take about as long as a fast disk does.
    """
    _advise_pages(tensor, _MADV_HUGEPAGE)


def release_pages(tensor: Tensor) -> None:
    """Ask Linux to reclaim the pages of a contiguous, memory-mapped `tensor`. They are read again on the next use."""
    _advise_pages(tensor, _MADV_PAGEOUT)


def _advise_pages(tensor: Tensor, advice: int) -> None:
    """A kernel that does not support `advice` returns an error, which is ignored."""
    if sys.platform == "linux":
        offset = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - offset), ctypes.c_size_t(offset + tensor.nbytes)
        ctypes.CDLL(None).madvise(start, length, advice)
