"""Compiles Triton kernels for a given compute capability without a GPU, by intercepting their launches."""

from contextlib import contextmanager
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver


class _MockDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # compiled kernels are cached by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def compile_without_launching(capability, get_key):
    """Yield a list that collects the compiled form of the kernels that the body launches.

    Compilation takes seconds, so of the launches with the same `get_key(name, args, kwargs)` only the first compiles.
    """
    compiled_kernels, keys, run = [], set(), JITFunction.run

    def compile_kernel(kernel, *args, warmup, **kwargs):
        if (key := get_key(kernel.__name__, args, kwargs)) not in keys:
            keys.add(key)
            compiled_kernels.append(run(kernel, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(driver, "_active", _MockDriver(capability)),
        mock.patch.object(JITFunction, "run", compile_kernel),
    ):
        yield compiled_kernels
