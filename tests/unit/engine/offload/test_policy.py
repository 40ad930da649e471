"""The placement policy at the released sizes, without moving any tensor."""

import random
from itertools import pairwise

import pytest

from h3_engine.model.registry import COMPONENT_NAMES, create_empty_component
from h3_engine.offload.manager import MARGIN_BYTES
from h3_engine.offload.parameter_group import group_parameters
from h3_engine.offload.policy import OFFLOAD_SLOTS, OUTER, plan_placement
from h3_engine.pipeline.memory_budget import get_min_weight_bytes
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_released_configs

GB, GIB = 10**9, 2**30
CUDA_CONTEXT_BYTES = GIB // 2


@pytest.fixture(scope="module")
def released_sizes():
    configs = get_released_configs()
    components = {name: create_empty_component(name, configs[name], Precision.INT8) for name in COMPONENT_NAMES[:-1]}
    components["transformer_ref"] = components["transformer"]
    return {
        (name, block_index): group.nbytes
        for name, component in components.items()
        for block_index, group in group_parameters(component).items()
    }


class SimulatedGpu:
    """Tracks the resident groups, and checks the policy's invariants after every placement."""

    def __init__(self, sizes, capacity):
        self.sizes, self.capacity, self.resident = sizes, capacity, set()
        self.lru_order = list(dict.fromkeys(name for name, _ in sizes))

    def count_bytes(self, keys):
        return sum(self.sizes[key] for key in keys)

    def place_components(self, in_use, activation_bytes, prefetch=None):
        free_bytes = self.capacity - self.count_bytes(self.resident) - activation_bytes
        is_single_pass = in_use[-1] == "text_encoder"
        placement = plan_placement(
            self.sizes, self.resident, self.lru_order, in_use, free_bytes, prefetch, is_single_pass
        )
        assert set(placement.evict) <= self.resident
        assert not self.resident & set(placement.load)
        self.resident = self.resident - set(placement.evict) | set(placement.load)
        self.lru_order.sort(key=lambda name: name == in_use[-1])

        offloaded = {(name, index) for name, blocks in placement.offloaded_blocks.items() for index in blocks}
        assert {key for key in self.sizes if key[0] in in_use} - self.resident == offloaded
        slot_bytes = sum(OFFLOAD_SLOTS * self.sizes[name, 0] for name in placement.offloaded_blocks)
        spare_bytes = self.capacity - self.count_bytes(self.resident) - slot_bytes - activation_bytes
        assert spare_bytes >= 0 or self.resident == {(name, OUTER) for name in in_use}
        if placement.evict or offloaded:  # no more was freed than necessary
            assert spare_bytes < max(self.sizes[key] for key in (*placement.evict, *offloaded))
        return placement

    def run_request(self, transformer="transformer", activation_bytes=8 * GB):
        """Return the bytes copied for one request, and the transformer's offloaded blocks."""
        stages = [("text_encoder", 2 * GB), (transformer, activation_bytes), ("audio_vae", 2 * GB), ("vae", 6 * GB)]
        prefetches = [name for name, _ in stages[1:]] + [None]
        placements = [
            self.place_components([name], size, prefetch)
            for (name, size), prefetch in zip(stages, prefetches, strict=True)
        ]
        copied_bytes = sum(self.count_bytes(placement.load) for placement in placements)
        return copied_bytes, placements[1].offloaded_blocks.get(transformer, ())


def make_gpu(sizes, memory_gib):
    return SimulatedGpu(sizes, int(memory_gib * GIB) - MARGIN_BYTES - CUDA_CONTEXT_BYTES)


@pytest.mark.parametrize("memory_gib", [94.97, 79.2])
def test_large_gpu_copies_weights_once(released_sizes, memory_gib):
    gpu = make_gpu(released_sizes, memory_gib)
    assert 50 * GB < gpu.run_request()[0] < 53 * GB
    assert gpu.run_request() == gpu.run_request(activation_bytes=25 * GB) == (0, ())
    gpu.run_request("transformer_ref")
    assert gpu.run_request() == gpu.run_request("transformer_ref") == (0, ())


def test_least_recently_used_component_is_evicted(released_sizes):
    gpu = make_gpu(released_sizes, 79.2)
    gpu.run_request("transformer_ref")
    gpu.run_request()
    evicted = gpu.place_components(["transformer"], 25 * GB).evict
    assert {name for name, _ in evicted} == {"transformer_ref"}
    assert len(evicted) < 45


def test_48_gb_gpu_swaps_without_offloading_blocks(released_sizes):
    gpu = make_gpu(released_sizes, 47.375)
    gpu.run_request()
    for _ in range(3):
        copied_bytes, offloaded_blocks = gpu.run_request()
        assert 0 < copied_bytes < 26 * GB
        assert not offloaded_blocks


def test_24_gb_gpu_offloads_evenly_spaced_blocks(released_sizes):
    gpu = make_gpu(released_sizes, 23.6)
    _, offloaded_blocks = gpu.run_request()
    assert 10 < len(offloaded_blocks) < 20
    assert 0 not in offloaded_blocks
    assert all(1 < later - earlier < 6 for earlier, later in pairwise(offloaded_blocks))
    assert gpu.run_request()[1] == offloaded_blocks


def test_text_encoder_is_offloaded_instead_of_evicting_the_transformer(released_sizes):
    gpu = make_gpu(released_sizes, 23.6)
    gpu.run_request(activation_bytes=6 * GB)
    placement = gpu.place_components(["text_encoder"], 2 * GB, "transformer")
    assert len(placement.offloaded_blocks["text_encoder"]) > 45
    assert not [key for key in placement.evict if key[0] == "transformer"]


@pytest.mark.parametrize("name", ["transformer", "text_encoder", "vae"])
def test_planning_knows_the_size_of_an_offloaded_component(released_sizes, name):
    expected = released_sizes[name, OUTER] + OFFLOAD_SLOTS * released_sizes[name, 0]
    assert expected <= get_min_weight_bytes(name, Precision.INT8) < 1.1 * expected


def test_invariants_hold_for_random_usage(released_sizes):
    rng = random.Random(0)
    for _ in range(30):
        gpu = SimulatedGpu(released_sizes, rng.randint(4, 100) * GB)
        for _ in range(15):
            in_use = rng.sample(COMPONENT_NAMES, rng.choice([1, 1, 2]))
            gpu.place_components(in_use, rng.randint(0, 30) * GB, rng.choice(COMPONENT_NAMES))
