"""A request's noise. It is sampled on the CPU and in diffusers' order, so that a seed means the same everywhere."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor


class NoiseSource:
    def __init__(self, seed: int, first_shape: tuple[int, ...] | None = None) -> None:
        """With `first_shape`, a thread starts on the first sample now: a 768p clip's takes tens of milliseconds."""
        self.generator = torch.Generator().manual_seed(seed)
        self._first_sample: Future[Tensor] | None = None
        if first_shape is not None:
            executor = ThreadPoolExecutor(1, "noise")
            self._first_sample = executor.submit(torch.randn, first_shape, generator=self.generator)
            executor.shutdown(wait=False)

    def sample_noise(self, *shape: int) -> Tensor:
        if self._first_sample is None:
            return torch.randn(shape, generator=self.generator)
        noise, self._first_sample = self._first_sample.result(), None
        assert noise.shape == shape
        return noise
