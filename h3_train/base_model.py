"""The frozen base transformer: resident, offloaded or sharded over the ranks, with activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from h3_engine.distributed.env import get_world_size
from h3_engine.model.block import DIFFUSERS_LINEARS, Block
from h3_engine.model.transformer import Transformer
from h3_engine.settings import Precision
from h3_engine.weights.folds import resize_fold
from h3_train.int8_linear import DifferentiableInt8Method
from h3_train.sharding import ShardedBlocks

_ATTENTION_OPERATORS = [
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
]


class ActivationPolicy(Enum):
    """What each block keeps for the backward pass, fastest first. All give the same gradients."""

    KEEP_ATTENTION = auto()  # its input and its attention output
    RECOMPUTE = auto()  # its input
    OFFLOAD = auto()  # its input, in host memory


def count_shards(transformer: Transformer) -> int:
    """An int8 base is not sharded: each rank has all of it, and offloads what does not fit."""
    return 1 if transformer.precision == Precision.INT8 else get_world_size()


def build_frozen_base(
    source: Transformer,
    device: torch.device,
    policy: ActivationPolicy = ActivationPolicy.RECOMPUTE,
    prepare_block: Callable[[int], None] | None = None,
) -> Transformer:
    """Return a copy of `source`, an fp32, bf16 or int8 transformer, that shares its tensors where possible.

    With `prepare_block`, the caller manages the weights' device, and it is called before a block is recomputed.
    """
    transformer = Transformer(source.config, source.precision, source.backend).requires_grad_(False).eval()
    resize_fold(transformer.fold, len(source.fold.basis))  # a store with merged LoRAs may have a higher rank
    transformer.load_state_dict(source.state_dict(), assign=True)
    if count_shards(transformer) > 1:
        shards = ShardedBlocks(transformer.blocks, device)
        for child in transformer.children():
            if child is not transformer.blocks:
                child.to(device)
        for parameter in transformer.parameters(recurse=False):  # a pruned checkpoint's AdaLN table
            parameter.data = parameter.to(device)
        prepare_block = shards.gather_for_backward
    elif prepare_block is None:
        transformer.to(device)
    for index in range(len(transformer.blocks)):
        block: Any = transformer.get_block(index)
        if transformer.precision == Precision.INT8:
            _make_int8_differentiable(block)
        block.forward = partial(
            _run_checkpointed, block.forward, policy, prepare_block and partial(prepare_block, index)
        )
    return transformer


def _make_int8_differentiable(block: Block) -> None:
    method = DifferentiableInt8Method()
    for name in DIFFUSERS_LINEARS:
        getattr(block, name).method = method
    block.lora_a_dtype = method.get_lora_a_dtype(block.dtype)
    block.is_quantized = False  # 8-bit attention and its KV cache have no backward


def _run_checkpointed(
    forward: Callable[..., Tensor],
    policy: ActivationPolicy,
    prepare_weights: Callable[[], None] | None,
    *arguments: Any,
) -> Tensor:
    """The LoRA weights are among `arguments`, so the recomputation always uses the forward's LoRA."""
    if not torch.is_grad_enabled():
        return forward(*arguments)
    contexts: tuple[AbstractContextManager[Any], AbstractContextManager[Any]] = nullcontext(), nullcontext()
    if policy == ActivationPolicy.KEEP_ATTENTION:
        contexts = create_selective_checkpoint_contexts(_ATTENTION_OPERATORS)

    @contextmanager
    def enter_recomputation() -> Iterator[None]:
        # Autograd runs its nodes in reverse order of creation. The previously recomputed block has therefore finished
        # its backward, and its weights can be released.
        if prepare_weights is not None:
            prepare_weights()
        with contexts[1]:
            yield

    def make_contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        return contexts[0], enter_recomputation()

    is_offloaded = policy == ActivationPolicy.OFFLOAD
    with torch.autograd.graph.save_on_cpu(pin_memory=arguments[0].is_cuda) if is_offloaded else nullcontext():
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=make_contexts)
