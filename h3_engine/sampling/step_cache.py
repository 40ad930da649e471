"""A step cache with a fixed list of computed steps. It reads nothing back from the GPU, and its cost is known."""

from typing import Any

from torch import Tensor

from h3_engine.model.forward_context import BlockFn


class StepCache:
    """A cached step runs block 0, and adds what the other blocks added in the last computed step.

    Its two methods are values for `ForwardContext.block_fn`.
    """

    def __init__(self, run_block: BlockFn, num_blocks: int) -> None:
        self._run_block = run_block
        self._last_index = num_blocks - 1
        self._first_output: Tensor | None = None
        self._residual: Tensor | None = None

    def compute_block(self, index: int, *arguments: Any) -> Tensor:
        output = self._run_block(index, *arguments)
        if index == 0:
            self._first_output, self._residual = output, None
        if index == self._last_index:
            assert self._first_output is not None
            self._residual = output - self._first_output
            self._first_output = None
        return output

    def reuse_block(self, index: int, *arguments: Any) -> Tensor:
        assert self._residual is not None
        hidden = arguments[0]
        return self._run_block(index, *arguments) + self._residual if index == 0 else hidden
