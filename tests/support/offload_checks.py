"""Offloading and random-weight tests that run on the CPU and on a GPU. A subclass sets `device`."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn

from benchmarks.synthetic_weights import random_part
from h3_engine.model.linear import FusedLinear
from h3_engine.offload.h2d_copier import HostToDeviceCopier
from h3_engine.offload.manager import OffloadManager
from h3_engine.settings import Precision
from h3_engine.weights import random_init
from h3_engine.weights.configs import get_test_configs
from h3_engine.weights.conversion.rules import BASIS_KEY
from h3_engine.weights.load import Weights, load_weights
from h3_engine.weights.source import open_checkpoint
from tests.support.checkpoints import make_settings


class ToyComponent(nn.Module):
    """Ten blocks and one outer layer of equal size, and a non-persistent buffer."""

    def __init__(self, seed, hidden_size):
        super().__init__()
        torch.manual_seed(seed)
        self.input_layer = nn.Linear(hidden_size, hidden_size)
        self.register_buffer("gain", torch.rand(()) + 1, persistent=False)
        self.blocks = nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(10))

    def forward(self, hidden):
        hidden = self.input_layer(hidden) * self.gain
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden


class OffloadHarness:
    """Components "a" and "b" on a device that fits `capacity_blocks`. Memory use is measured with weak references."""

    def __init__(self, device, capacity_blocks, hidden_size=64, num_tokens=4):
        components = {name: ToyComponent(seed, hidden_size).requires_grad_(False) for seed, name in enumerate("ab")}
        self.input = torch.randn(num_tokens, hidden_size).to(device)
        self.expected = {
            name: ToyComponent(seed, hidden_size).to(device)(self.input).detach() for seed, name in enumerate("ab")
        }
        self.block_bytes = (hidden_size + 1) * hidden_size * 4
        self.capacity, self.allocations, self.peak_bytes = capacity_blocks * self.block_bytes + 8, [], 0
        self.manager = OffloadManager(
            components, device, get_free_bytes=lambda _: self.capacity - self.get_used_bytes()
        )
        self.manager.copier = HostToDeviceCopier(device, chunk_bytes=self.block_bytes // 3)
        self.weights = Weights(components, self.manager)
        self.host_pointers = self.get_parameter_pointers()
        submit = self.manager.copier.submit

        def track_and_submit(pairs, *options):
            self.allocations += [(weakref.ref(destination), destination.nbytes) for _, destination in pairs]
            self.peak_bytes = max(self.peak_bytes, self.get_used_bytes())
            return submit(pairs, *options)

        self.manager.copier.submit = track_and_submit
        for component in components.values():
            for module in (component.input_layer, *component.blocks):
                module.register_forward_hook(self.assert_uses_device_copy)

    def assert_uses_device_copy(self, module, *_):
        assert module.weight.data_ptr() not in self.host_pointers

    def get_parameter_pointers(self):
        return {x.data_ptr() for component in self.weights.components.values() for x in component.parameters()}

    def get_used_bytes(self):
        return sum(size for reference, size in self.allocations if reference() is not None)

    def run_component(self, name, activation_blocks=0, prefetch=None, forward_count=2):
        """Check the component's output, and return the number of blocks copied for it."""
        initial_bytes = self.weights.copied_bytes
        with self.weights.on_device(name, activation_blocks * self.block_bytes, prefetch) as component:
            outputs = [component(self.input) for _ in range(forward_count)]
            assert all(output.equal(self.expected[name]) for output in outputs)
        return (self.weights.copied_bytes - initial_bytes) // self.block_bytes


def list_tensors(module):
    return [*module.parameters(), *module.buffers()]


class OffloadChecks:
    device: torch.device

    @pytest.mark.parametrize("capacity_blocks", [3, 7, 12, 16, 30])
    def test_output_is_exact_within_any_capacity(self, capacity_blocks):
        harness = OffloadHarness(self.device, capacity_blocks)
        for name, prefetch in ("ab", "ba", "aa", "ab", "bb"):
            harness.run_component(name, prefetch=prefetch)
        assert 0 < harness.peak_bytes <= harness.capacity

    def test_only_missing_blocks_are_copied(self):
        harness = OffloadHarness(self.device, 22)
        assert harness.run_component("a", prefetch="b") == 22
        assert harness.run_component("b") == harness.run_component("a") == 0
        blocks = [block for component in harness.weights.components.values() for block in component.blocks]
        assert not any(block._forward_pre_hooks for block in blocks)
        assert harness.run_component("a", activation_blocks=3) == 0
        assert harness.run_component("b") == 3
        harness.weights.evict()
        assert harness.get_used_bytes() == 0
        assert harness.get_parameter_pointers() == harness.host_pointers

    @pytest.mark.parametrize(("capacity_blocks", "expected"), [(6, True), (11, False)])
    def test_is_offloaded_after_synchronize(self, capacity_blocks, expected):
        weights = OffloadHarness(self.device, capacity_blocks).weights
        with weights.on_device("a", 0):
            assert weights.is_offloaded("a")  # its blocks are still being copied
            weights.settle()
            assert weights.is_offloaded("a") == expected

    def test_copy_to_device_returns_equal_copy(self):
        tensor = torch.arange(10_000)  # several staging chunks
        copy = OffloadHarness(self.device, 30).weights.copy_to_device(tensor)
        assert copy.device.type == self.device.type
        assert copy.data_ptr() != tensor.data_ptr()
        assert copy.cpu().equal(tensor)

    def test_nested_use_offloads_outer_component(self):
        harness = OffloadHarness(self.device, 16)
        with harness.weights.on_device("a", 0) as component:
            for _ in range(2):
                assert component(harness.input).equal(harness.expected["a"])
                harness.run_component("b")
        assert harness.peak_bytes <= harness.capacity

    @pytest.mark.parametrize("capacity_blocks", [6, 16])
    def test_recovers_from_cancelled_failed_and_abandoned_requests(self, capacity_blocks):
        harness = OffloadHarness(self.device, capacity_blocks)

        def start_request(name):
            with harness.weights.on_device(name, 0, then="b") as component:
                for block in component.blocks:
                    yield block(harness.input)

        def run_on_new_thread(function):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(torch.inference_mode()(function)).result()

        cancelled, failed, abandoned = start_request("a"), start_request("b"), start_request("a")
        run_on_new_thread(lambda: [next(cancelled), next(cancelled), cancelled.close()])
        run_on_new_thread(lambda: harness.run_component("b"))
        with pytest.raises(ZeroDivisionError):
            run_on_new_thread(lambda: [next(failed), failed.throw(ZeroDivisionError())])
        harness.run_component("a")
        run_on_new_thread(lambda: next(abandoned))
        run_on_new_thread(lambda: harness.run_component("b"))
        abandoned.close()
        harness.run_component("a")
        assert harness.peak_bytes <= harness.capacity

    def test_real_components_round_trip(self, checkpoint, settings):
        components = load_weights(checkpoint, settings).components
        weights = Weights(components, OffloadManager(components, self.device))
        for name, component in components.items():
            host_tensors = list_tensors(component)
            with weights.on_device(name, 0):
                weights.settle()
                for host_tensor, copy in zip(host_tensors, list_tensors(component), strict=True):
                    assert copy.device.type == self.device.type
                    assert copy.data_ptr() != host_tensor.data_ptr()
                    assert copy.cpu().equal(host_tensor)
            weights.evict()
            assert all(x is host_tensor for x, host_tensor in zip(list_tensors(component), host_tensors, strict=True))

    def test_weight_norm_product_is_released(self, checkpoint, settings):
        components = load_weights(checkpoint, settings).components
        latents = torch.randn(2, 32, 3)
        expected = components["audio_vae"].decode(latents).sample
        weights = Weights(components, OffloadManager(components, self.device))
        for _ in range(2):
            with weights.on_device("audio_vae", 0) as audio_vae:
                actual = audio_vae.decode(latents.to(self.device)).sample.cpu()
                torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
            assert audio_vae.decoder.conv_pre.weight.is_meta


class RandomInitChecks:
    device: torch.device

    @pytest.mark.parametrize("name", ["transformer", "audio_vae"])
    def test_random_weights_are_lazy_and_deterministic(self, tmp_path, name):
        settings = make_settings(tmp_path, model_repo="random", quant="int8", device=self.device.type)
        configs = get_test_configs()
        weights = load_weights(replace(open_checkpoint(settings), configs=configs), settings)
        assert all(x.is_meta for component in weights.components.values() for x in component.parameters())
        assert not list(tmp_path.rglob("*.safetensors"))

        expected = random_part(name, configs[name], Precision.INT8, self.device).state_dict()
        for reset in (weights.evict, weights.evict, lambda: weights.keep_on_host(name)):
            reset()
            with torch.inference_mode(), weights.on_device(name, 0) as component:
                weights.settle()
                assert all(x.equal(expected[key]) for key, x in component.state_dict().items())
        weights.evict()
        assert all(x.device.type == "cpu" for x in component.parameters())

    @pytest.mark.parametrize(
        ("precision", "tolerance"),
        [(Precision.BF16, 0.02), (Precision.INT8, 0.02), (Precision.FP8, 0.08), (Precision.NVFP4, 0.3)],
    )
    def test_all_precisions_share_underlying_weights(self, monkeypatch, precision, tolerance):
        monkeypatch.setattr(random_init, "_CHUNK_ELEMENTS", 96 * 50)
        config = get_test_configs()["transformer"] | {"num_layers": 1}
        reference, quantized = (
            random_part("transformer", config, each, self.device, seed=4).cpu() for each in (Precision.FP32, precision)
        )
        layers = {name: layer for name, layer in reference.blocks[0].named_children() if isinstance(layer, FusedLinear)}
        assert len(layers) == 4
        for name, layer in layers.items():
            inputs = torch.randn(64, layer.in_features)
            expected, actual = layer(inputs), quantized.blocks[0].get_submodule(name)(inputs.bfloat16())
            assert 0.4 < expected.std() < 1.2
            assert (actual - expected).norm() / expected.norm() < tolerance
        basis = quantized.get_parameter(BASIS_KEY)
        torch.testing.assert_close(basis @ basis.T, torch.eye(len(basis)))
        if precision == Precision.INT8:
            assert 35 < quantized.blocks[0].fc1.weight.float().std() < 55  # Gaussian; uniform values would give 73
