"""The mock Hub as fixtures. Override `hub_class` or `hub_token` in a test module to customize `hub`."""

import pytest

from tests.support.hub import MockHub


@pytest.fixture(scope="module")
def hub_class():
    return MockHub


@pytest.fixture
def hub_token():
    return None


@pytest.fixture
def hub(hub_class, hub_token, tmp_path):
    """A running Hub that this process and its children use, with HF_HOME under `tmp_path`."""
    with hub_class() as server, server.connect(tmp_path / "hf-home", hub_token):
        yield server


@pytest.fixture(scope="module")
def module_hub(hub_class):
    """A running Hub for subprocesses, which connect with `get_environment`."""
    with hub_class() as server:
        yield server
