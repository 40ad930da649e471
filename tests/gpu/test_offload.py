import gc

import torch

from h3_engine.offload.manager import MARGIN_BYTES, OffloadManager, get_free_bytes
from tests.support.offload_checks import OffloadChecks, OffloadHarness, RandomInitChecks, ToyComponent

CUDA = torch.device("cuda")


class TestOffloadOnGpu(OffloadChecks, RandomInitChecks):
    device = CUDA


def test_copies_stay_ordered_when_host_runs_ahead():
    harness = OffloadHarness(CUDA, 5, hidden_size=2048, num_tokens=16_384)
    for name in "abab":
        harness.run_component(name, prefetch="b", forward_count=3)


def test_memory_fraction_limits_resident_weights():
    components = {"a": ToyComponent(0, 4096).requires_grad_(False)}  # 11 groups of 67 MB
    inputs = torch.randn(8, 4096, device=CUDA)
    expected = ToyComponent(0, 4096).to(CUDA)(inputs).detach()
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_allocated() + MARGIN_BYTES + 450 * 10**6
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        assert abs(get_free_bytes(CUDA) - 450 * 10**6) < 10**6
        manager = OffloadManager(components, CUDA)
        with manager.on_device("a", 0) as component:
            assert component(inputs).equal(expected)
            assert manager.offloaded_blocks["a"]
        assert torch.cuda.memory_allocated() <= limit - MARGIN_BYTES
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
