import pickle

import pytest
import torch

from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend, select_backend
from h3_engine.kernels.configs import GPU_ARCHS
from h3_engine.settings import Precision


def test_cpu_selects_reference_backend():
    assert select_backend("cpu") == REFERENCE_BACKEND


def test_unsupported_gpu_selects_fallback(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    backend = select_backend("cuda")
    assert backend == KernelBackend(is_gpu_fallback=True)
    assert not backend.quantizes_attention(Precision.INT8)


@pytest.mark.parametrize("capability", GPU_ARCHS)
def test_supported_gpu_selects_triton(monkeypatch, capability):
    triton_backend = pytest.importorskip("h3_engine.kernels.triton.backend")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: divmod(capability, 10))
    backend = select_backend("cuda", masks_padding=True)
    assert backend == triton_backend.TritonBackend(masks_padding=True, config=GPU_ARCHS[capability].default_config)
    assert pickle.loads(pickle.dumps(backend)) == backend
