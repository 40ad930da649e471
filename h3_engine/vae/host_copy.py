"""Asynchronous copies of decoded frames to host memory, as 8-bit YUV."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from h3_engine.errors import GenerationError
from h3_engine.media.yuv import rgb_to_yuv420


def start_yuv_copy(rgb: Tensor) -> Callable[[], np.ndarray]:
    """Enqueue the conversion and copy of RGB (3, frames, height, width). Return a function that waits for them."""
    is_finite = rgb.sum().isfinite().to("cpu", non_blocking=True)
    yuv = rgb_to_yuv420(rgb).to("cpu", non_blocking=True)
    copy_done = torch.cuda.current_stream().record_event() if rgb.is_cuda else None

    def wait_for_copy() -> np.ndarray:
        if copy_done is not None:
            copy_done.synchronize()
        if not is_finite:
            raise GenerationError("The decoder gave values that are not finite; try another seed, or H3_QUANT=fp32.")
        return yuv.numpy()

    return wait_for_copy


def iter_host_yuv(rgb_batches: Iterable[Tensor]) -> Iterator[np.ndarray]:
    """Yield each batch as YUV once the next one is enqueued, so that the GPU does not idle."""
    wait_for_previous = None
    for wait_for_copy in map(start_yuv_copy, rgb_batches):
        if wait_for_previous is not None:
            yield wait_for_previous()
        wait_for_previous = wait_for_copy
    if wait_for_previous is not None:
        yield wait_for_previous()
