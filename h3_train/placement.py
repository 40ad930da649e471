"""Fits a run into the GPU's memory: which activations are kept, and how much the offload manager leaves free."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import cast

import torch

from h3_engine.lora.types import LoraSet
from h3_engine.model.block import pad_lora_rank
from h3_engine.model.transformer import LoraState, Transformer
from h3_engine.offload.manager import get_free_bytes
from h3_engine.offload.policy import OFFLOAD_SLOTS
from h3_engine.pipeline.lora_manager import LoraManager
from h3_engine.pipeline.memory_budget import GB, get_denoising_bytes
from h3_engine.settings import Precision
from h3_engine.weights.load import Weights
from h3_train.base_model import ActivationPolicy, build_frozen_base, count_shards
from h3_train.config import DEFAULT_RANK, TrainingConfig

_OVERHEAD_BYTES = 2 * GB  # a dequantized weight, kernel workspaces and allocator fragmentation
_BACKWARD_ELEMENTS_PER_TOKEN = 200_000  # one block's recomputation and backward, at the released sizes


def count_parameter_bytes(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def get_activation_bytes(transformer: Transformer, seq_len: int, policy: ActivationPolicy, has_kv_cache: bool) -> int:
    block = transformer.get_block(0)
    hidden_size = transformer.config["hidden_size"]
    inner_dim = block.num_heads * block.head_dim
    kept_per_block = {
        ActivationPolicy.KEEP_ATTENTION: hidden_size + inner_dim,
        ActivationPolicy.RECOMPUTE: hidden_size,
        ActivationPolicy.OFFLOAD: 0,
    }[policy]
    if has_kv_cache:  # the backward then covers one chunk at a time
        kept_per_block = 2 * inner_dim
    num_elements = seq_len * (len(transformer.blocks) * kept_per_block + _BACKWARD_ELEMENTS_PER_TOKEN)
    return _OVERHEAD_BYTES + num_elements * transformer.dtype.itemsize


def select_activation_policy(transformer: Transformer, seq_len: int, free_bytes: int) -> ActivationPolicy:
    """Return the fastest policy that fits. Copying weights overlaps compute, so they are offloaded first."""
    stack_bytes = count_parameter_bytes(transformer.blocks)
    slot_bytes = OFFLOAD_SLOTS * stack_bytes // len(transformer.blocks)
    resident_bytes = stack_bytes // count_shards(transformer)
    free_bytes -= count_parameter_bytes(transformer) - stack_bytes + slot_bytes
    for policy, weight_bytes in (
        (ActivationPolicy.KEEP_ATTENTION, resident_bytes),
        (ActivationPolicy.RECOMPUTE, resident_bytes if count_shards(transformer) > 1 else 0),
    ):
        if weight_bytes + get_activation_bytes(transformer, seq_len, policy, has_kv_cache=False) <= free_bytes:
            return policy
    return ActivationPolicy.OFFLOAD


class BasePlacement:
    """Replaces a transformer of `weights` with the frozen base, which is usable inside the two context managers."""

    def __init__(
        self, weights: Weights, config: TrainingConfig, seq_len: int, device: torch.device, adapter: LoraSet | None
    ) -> None:
        """`seq_len` is that of the longest training example. `adapter` is the frozen training adapter."""
        self._weights, self._config, self._seq_len, self._adapter = weights, config, seq_len, adapter
        self._name = config.transformer
        self._lora_manager = LoraManager(weights, device)
        source = cast("Transformer", weights.components[self._name])
        manager = weights.offload_manager
        block = source.get_block(0)
        rank = config.rank or DEFAULT_RANK
        columns = len(source.blocks) * (sum(block.lora_a_sizes) + sum(block.lora_b_sizes))
        self._lora_bytes = (1 + config.is_distillation) * rank * columns * torch.float32.itemsize
        self._packed_bytes = pad_lora_rank(rank) * columns * source.dtype.itemsize

        self.policy = ActivationPolicy.RECOMPUTE
        if device.type == "cuda":
            lora_bytes = self._lora_bytes + self._get_lora_step_bytes(has_moments=False)
            self.policy = select_activation_policy(source, seq_len, get_free_bytes(device) - lora_bytes)
        self._is_offloadable = manager is not None and count_shards(source) == 1
        if manager is not None and self._is_offloadable:
            prepare_block = partial(manager.prepare_block, self._name, is_backward=True)
            weights.components[self._name] = self.transformer = build_frozen_base(
                source, device, self.policy, prepare_block
            )
            manager.remove_component(self._name)
            manager.add_component(self._name)
        else:
            weights.components[self._name] = self.transformer = build_frozen_base(source, device, self.policy)

    @contextmanager
    def place_for_training(self, has_moments: bool) -> Iterator[LoraState]:
        """Yield the training adapter's state. `has_moments` says that the optimizer's state is already allocated."""
        has_kv_cache = self._config.is_causal and self._config.is_distillation
        num_bytes = get_activation_bytes(self.transformer, self._seq_len, self.policy, has_kv_cache)
        with (
            self._reserve_bytes(num_bytes + self._get_lora_step_bytes(has_moments)),
            self._lora_manager.activate(self._name, self._adapter) as adapter_state,
        ):
            yield adapter_state

    def place_for_sampling(self, seq_len: int) -> AbstractContextManager[object]:
        """Samples are generated without the training adapter, as the LoRA will be used."""
        transformer = self.transformer
        precision = Precision.FP32 if transformer.precision == Precision.FP32 else Precision.BF16  # of attention
        num_bytes = get_denoising_bytes(seq_len, precision, transformer.backend)
        if self._config.is_causal:
            num_bytes = get_activation_bytes(transformer, seq_len, self.policy, has_kv_cache=True)
        return self._reserve_bytes(num_bytes + self._packed_bytes)

    def _get_lora_step_bytes(self, has_moments: bool) -> int:
        """Return the bytes of the LoRAs' gradients and moments, and of their packed copy and its gradient."""
        adapter_bytes = 0 if self._adapter is None else 2 * self._adapter.resident_bytes
        adapter_bytes += self._lora_manager.get_required_bytes(self._adapter, 0)
        return self._lora_bytes * (1 if has_moments else 3) + 2 * self._packed_bytes + adapter_bytes

    def _reserve_bytes(self, num_bytes: int) -> AbstractContextManager[object]:
        return self._weights.on_device(self._name, num_bytes) if self._is_offloadable else nullcontext()
