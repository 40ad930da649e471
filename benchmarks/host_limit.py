"""Imitates a Linux machine with less RAM, on which the page cache cannot hold all weights."""

import ctypes
import mmap
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from h3_engine.errors import H3Error
from h3_engine.offload.host_memory import get_host_memory_bytes
from h3_engine.offload.manager import OffloadManager
from h3_engine.weights.conversion.execution import check_disk_space
from h3_engine.weights.store import map_tensors, write_store_file

_MIN_AVAILABLE_BYTES = 2**31


@contextmanager
def limit_host_memory(ram_bytes: int) -> Iterator[None]:
    """Lock all RAM except `ram_bytes`. Unlike a cgroup, this also limits pages that are cached already."""
    locked_bytes = get_host_memory_bytes() - ram_bytes
    if not 0 < locked_bytes <= psutil.virtual_memory().available - _MIN_AVAILABLE_BYTES:
        raise H3Error(f"RAM cannot be limited to {ram_bytes / 2**30:.1f} GiB: the machine has less, or uses more.")
    with mmap.mmap(-1, locked_bytes, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_DONTFORK)
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        libc = ctypes.CDLL(None, use_errno=True)
        libc.madvise(address, ctypes.c_size_t(locked_bytes), mmap.MADV_HUGEPAGE)  # optional: fewer page faults
        if libc.mlock(address, ctypes.c_size_t(locked_bytes)):
            raise H3Error(f"mlock of {locked_bytes} bytes failed: {os.strerror(ctypes.get_errno())}; run as root.")
        yield


@torch.inference_mode(False)
def map_random_weights(manager: OffloadManager, names: Collection[str], directory: Path) -> None:
    """Write each parameter group of the random components `names` to a file, and memory-map it like a store's."""
    groups = {key: group for key, group in manager.groups.items() if key[0] in names}
    check_disk_space(directory, sum(group.nbytes for group in groups.values()))
    for (name, block_index), group in groups.items():
        group.start_copy(manager.device, manager.copier)
        group.wait_for_copy(manager.copier)
        path = directory / f"{name}-{block_index}.safetensors"
        write_store_file(path, {key: x.cpu() for key, x in (group.device_tensors or {}).items()}, "random", 1)
        group.host_tensors, group.initializer = map_tensors([path]), None
        group.evict(manager.copier)
