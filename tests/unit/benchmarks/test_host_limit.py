"""The imitation of a machine with less RAM."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from benchmarks import host_limit
from benchmarks.synthetic_weights import random_part
from h3_engine.errors import H3Error
from h3_engine.model.registry import create_empty_component
from h3_engine.offload.manager import OffloadManager
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_test_configs
from h3_engine.weights.random_init import RandomInitializer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses mlock and /proc")


def get_locked_kib():
    return int(re.search(r"VmLck:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_memory_above_the_limit_is_locked(monkeypatch):
    monkeypatch.setattr(host_limit, "get_host_memory_bytes", lambda: 2**35)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**34))
    initial_kib = get_locked_kib()
    with host_limit.limit_host_memory(2**35 - 2**16):
        assert get_locked_kib() == initial_kib + 64
    assert get_locked_kib() == initial_kib
    with pytest.raises(H3Error, match=r"cannot be limited to 64\.0 GiB"), host_limit.limit_host_memory(2**36):
        pass


def test_random_weights_become_mapped_files(tmp_path):
    arguments = ("transformer", get_test_configs()["transformer"], Precision.INT8)
    module, expected = create_empty_component(*arguments), random_part(*arguments, "cpu").state_dict()
    initializers = {"transformer": RandomInitializer("transformer", module, seed=0)}
    manager = OffloadManager({"transformer": module}, torch.device("cpu"), initializers, lambda _: 2**40)
    host_limit.map_random_weights(manager, ["transformer"], tmp_path)
    assert len(paths := set(map(str, tmp_path.iterdir()))) == len(manager.groups)
    assert paths <= {region.path for region in psutil.Process().memory_maps()}
    with manager.on_device("transformer", 0):
        manager.synchronize()
        torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
