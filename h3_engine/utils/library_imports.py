"""Shortens the import of torch, diffusers and transformers in a new process."""

import atexit
import gc
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

# diffusers and transformers import these if they are installed. Only `h3 bench` needs them, except torchao on demand.
_UNUSED_LIBRARIES = ("comfy_kitchen", "peft", "scipy", "sklearn", "torchao")


@contextmanager
def configure_imports(hide_optional_libraries: bool = False) -> Iterator[None]:
    """Wrap the import of torch and the libraries built on it, to make it faster."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with ExitStack() as stack:
        if "diffusers" not in sys.modules:
            stack.enter_context(_pause_garbage_collection())
            if hide_optional_libraries:
                stack.enter_context(_hide_optional_libraries())
        yield


def configure_minimal_imports() -> AbstractContextManager[None]:
    return configure_imports(hide_optional_libraries=True)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Imports create millions of long-lived objects. They are frozen on exit, so that later collections skip them."""
    atexit.register(gc.unfreeze)  # else Triton's bindings report their objects as leaked
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


@contextmanager
def _hide_optional_libraries() -> Iterator[None]:
    hidden_names = [name for name in _UNUSED_LIBRARIES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]  # None makes a module unavailable
    scan_distributions = importlib.metadata.packages_distributions
    try:
        import torch  # noqa: F401 (it keeps a reference to the function that is replaced next)

        # The scan checks every installed file, and both libraries need its result only for optional packages.
        importlib.metadata.packages_distributions = dict
        yield
    finally:
        importlib.metadata.packages_distributions = scan_distributions
        for name in hidden_names:
            del sys.modules[name]
