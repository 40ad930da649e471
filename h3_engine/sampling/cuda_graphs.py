"""Replays a function of tensors as CUDA graphs, one per combination of input shapes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class CudaGraphCache:
    """Every other tensor that the function reads must keep its address, and the function must not synchronize."""

    def __init__(self) -> None:
        self._captures: dict[tuple[torch.Size, ...], _Capture | None] = {}

    def __len__(self) -> int:
        return sum(capture is not None for capture in self._captures.values())

    def run(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. The next call may overwrite the result."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captures:  # the first call compiles and loads kernels, which cannot be captured
            self._captures[shapes] = None
            return function(*inputs)
        capture = self._captures[shapes] or self._capture_graph(function, inputs)
        self._captures[shapes] = capture
        torch._foreach_copy_(capture.inputs, list(inputs))
        capture.graph.replay()
        return capture.output

    def _capture_graph(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> _Capture:
        graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        pool = next((capture.graph.pool() for capture in self._captures.values() if capture), None)
        # Relaxed mode, because other threads may be copying weights, and from torch 2.13 a compiled package
        # synchronizes with the default stream whenever it is given a block's weights.
        with torch.cuda.graph(graph, pool, capture_error_mode="relaxed"):
            return _Capture(graph, static_inputs, function(*static_inputs))
