"""Host-to-device copies on a dedicated thread and stream, so that they overlap compute.

The caller allocates and frees the destination tensors on its own stream, so the caching allocator never sees a second
stream. Two events order the streams: the copy waits until the memory's previous user has finished, and the caller's
stream waits for the copy before it reads or frees the memory.

`torch.cpu` provides no-op streams and events, so this module also runs without a GPU.
"""

import itertools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from h3_engine.offload.host_memory import release_pages

CHUNK_BYTES = 32 * 2**20
_STAGING_BUFFER_COUNT = 4


@dataclass(eq=False)
class Transfer:
    """A queued copy of several tensors."""

    pairs: list[tuple[Tensor, Tensor]]  # (source, destination), both contiguous
    allocated_event: Any  # recorded on the caller's stream
    copied_event: Any  # recorded on the copy stream
    releases_sources: bool = False  # whether each source's pages leave the page cache once they are copied
    enqueued: Future[None] = field(default_factory=Future)  # resolves when `copied_event` has been recorded


class HostToDeviceCopier:
    """Runs transfers one at a time, in chunks, through a ring of pinned staging buffers."""

    def __init__(self, device: torch.device, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._chunk_bytes = chunk_bytes
        self._device_module = torch.get_device_module(device)
        self._stream = self._device_module.Stream()
        with torch.inference_mode(False):  # the copy thread writes to these buffers
            buffers = [
                torch.empty(chunk_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
                for _ in range(_STAGING_BUFFER_COUNT)
            ]
        self._staging_buffers = itertools.cycle([(buffer, self._device_module.Event()) for buffer in buffers])
        self._pending: list[Transfer] = []
        self._lock = threading.Lock()
        # A new thread defaults to GPU 0 and would create a CUDA context there, whichever GPU this process uses.
        device_index = self._device_module.current_device()
        self._executor = ThreadPoolExecutor(1, "h3-h2d-copy", self._device_module.set_device, (device_index,))

    def submit(self, pairs: Sequence[tuple[Tensor, Tensor]], releases_sources: bool = False) -> Transfer:
        """Queue a copy of each (source, destination) pair."""
        transfer = Transfer(list(pairs), self._device_module.Event(), self._device_module.Event(), releases_sources)
        transfer.allocated_event.record(self._device_module.current_stream())
        with self._lock:
            self._pending.append(transfer)
        self._executor.submit(self._run_next_transfer)
        return transfer

    def prioritize(self, transfers: Iterable[Transfer]) -> None:
        """Move the `transfers` that have not started to the front of the queue, in the given order."""
        priorities = {transfer: index for index, transfer in enumerate(transfers)}
        with self._lock:
            self._pending.sort(key=lambda transfer: priorities.get(transfer, len(priorities)))

    def wait(self, transfer: Transfer) -> None:
        """Make the caller's stream wait for `transfer`. The host blocks only until the copy is enqueued."""
        self.prioritize([transfer])
        try:
            transfer.enqueued.result()
        finally:
            transfer.copied_event.wait(self._device_module.current_stream())

    def cancel(self, transfer: Transfer) -> None:
        """Cancel `transfer`, or wait for it if it has started. Its destinations may be freed afterwards."""
        if not transfer.enqueued.cancel():
            with suppress(Exception):  # the result is discarded
                self.wait(transfer)
        transfer.pairs.clear()

    def _run_next_transfer(self) -> None:
        with self._lock:
            transfer = self._pending.pop(0)
        if transfer.enqueued.set_running_or_notify_cancel():
            try:
                self._copy_tensors(transfer)
            except Exception as error:
                transfer.enqueued.set_exception(error)
            else:
                transfer.enqueued.set_result(None)

    def _copy_tensors(self, transfer: Transfer) -> None:
        with self._device_module.stream(self._stream):
            transfer.allocated_event.wait(self._stream)
            try:
                for pair in transfer.pairs:
                    chunks = (tensor.detach().view(-1).view(torch.uint8).split(self._chunk_bytes) for tensor in pair)
                    for source, destination in zip(*chunks, strict=True):
                        buffer, buffer_free_event = next(self._staging_buffers)
                        buffer_free_event.synchronize()
                        staged = buffer[: len(source)].copy_(source)  # reads from disk if the pages are not cached
                        destination.copy_(staged, non_blocking=True)
                        buffer_free_event.record(self._stream)
                    if transfer.releases_sources:
                        release_pages(pair[0])
            finally:
                transfer.pairs.clear()
                transfer.copied_event.record(self._stream)
