"""Measures how fast this machine reads the weight files, whether from the page cache or from the disk."""

import random
import time
from collections.abc import Sequence
from pathlib import Path

from h3_engine.offload.h2d_copier import CHUNK_BYTES

_SAMPLE_COUNT, _TIMEOUT_SECONDS = 64, 5.0


def measure_read_rate(paths: Sequence[Path]) -> float | None:
    """Return bytes per second over chunks from random offsets of `paths`, or None if they hold too little to time.

    Random offsets meet cached and uncached pages in the same proportion as a cold worker does.
    """
    sizes = {path: size for path in paths if (size := path.stat().st_size) >= CHUNK_BYTES}
    if not sizes:
        return None
    buffer = bytearray(CHUNK_BYTES)
    total_bytes = 0
    start_time = time.perf_counter()
    for path in random.choices(list(sizes), list(sizes.values()), k=_SAMPLE_COUNT):
        with path.open("rb", buffering=0) as file:
            file.seek(random.randint(0, sizes[path] - CHUNK_BYTES))
            total_bytes += file.readinto(buffer)
        if time.perf_counter() - start_time > _TIMEOUT_SECONDS:
            break
    return total_bytes / (time.perf_counter() - start_time)
