"""Runs other architectures' kernel variants on Hopper, with the `mma.sync` instruction that they multiply with.

This checks and ranks the variants. It predicts no time on those GPUs, whose SMs have less shared memory.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

MMA_SYNC_CAPABILITIES = (120, 86)  # with TMA and without; sm80 and sm89 have the candidates of sm86


@contextmanager
def force_mma_sync() -> Iterator[None]:
    """Make Triton compile with `mma.sync` in place of Hopper's `wgmma`."""
    _clear_loaded_kernels()
    try:
        with mock.patch.dict(os.environ, DISABLE_MMA_V3="1"):
            yield
    finally:
        _clear_loaded_kernels()


def _clear_loaded_kernels() -> None:
    """The variable is part of the key of Triton's disk cache, but not of its cache in memory."""
    from triton.runtime import JITFunction

    for value in gc.get_objects():
        if type(value) is JITFunction:
            value.device_caches.clear()
