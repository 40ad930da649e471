import atexit
import gc
import os
import signal
from pathlib import Path

import pytest
import torch

from tests.support.cache import SHARED_DATA

TESTS_ROOT = Path(__file__).parent
TIER_MARKERS = {"e2e": pytest.mark.slow, "gpu": pytest.mark.gpu}
# The longest file, and one for each shared package, so that no worker waits for another's build.
FIRST_FILES = ("test_triton_kernels.py", "test_bench.py", "test_aoti_binding.py")

# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = [f"tests.support.{path.stem}" for path in sorted(TESTS_ROOT.glob("support/*_fixtures.py"))]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exempt the imported libraries' objects from garbage collection, which would scan them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # else Triton's bindings report their objects as leaked


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since the end-to-end tests often wait for a server or a browser."""
    return os.cpu_count() + 1


def get_tier(item):
    return item.path.relative_to(TESTS_ROOT).parts[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The end-to-end files take longest. Starting with them keeps all workers busy until the end.
    items.sort(key=lambda item: (get_tier(item) != "e2e", item.path.name not in FIRST_FILES))
    for item in items:
        if marker := TIER_MARKERS.get(get_tier(item)):
            item.add_marker(marker)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def shared_data():
    """The directory of released configs, tensor names, tokenizer and packing vectors."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the reference data is not at {SHARED_DATA}")
    return SHARED_DATA
