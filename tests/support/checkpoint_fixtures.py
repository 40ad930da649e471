"""The random fp32 miniature on the CPU, as fixtures."""

import pytest


@pytest.fixture(scope="session")
def settings():
    from tests.support.checkpoints import make_settings

    return make_settings()


@pytest.fixture(scope="session")
def checkpoint():
    from h3_engine.weights.source import open_checkpoint
    from tests.support.checkpoints import make_settings

    return open_checkpoint(make_settings())


@pytest.fixture(scope="module")
def model():
    """Loaded per module, because a model keeps caches and counters. Its store is converted once per run."""
    import h3_core
    from tests.support.checkpoints import make_settings

    return h3_core.load(make_settings(), compiled=False)


@pytest.fixture(scope="module")
def reference_pipeline():
    from tests.support.checkpoints import load_reference_pipeline

    return load_reference_pipeline()
