"""The extension points of `ForwardContext`. The integration tests compare the forward pass with diffusers."""

from functools import partial

import pytest
import torch

from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.model.block import Block
from h3_engine.model.forward_context import ForwardContext, KVCacheView
from h3_engine.model.registry import copy_with_backend, create_empty_component
from h3_engine.model.transformer import AUDIO, VIDEO, LoraState, SequenceLayout
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_test_configs

NUM_BLOCKS = 6


@pytest.fixture(scope="module")
def transformer():
    config = get_test_configs()["transformer"] | {"num_layers": NUM_BLOCKS}
    model, generator = create_empty_component("transformer", config, Precision.FP32), torch.Generator().manual_seed(0)
    weights = {name: 0.1 * torch.randn(x.shape, generator=generator) for name, x in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    return model


@pytest.fixture(scope="module")
def predict(transformer):
    """The forward pass over 2 text, 4 audio and 10 video tokens, as a function of the context."""
    config, randn = transformer.config, partial(torch.randn, generator=torch.Generator().manual_seed(1))
    layout = SequenceLayout(
        positions=randn(16, 3),
        modalities=torch.tensor([1] * 2 + [2] * 4 + [0] * 10),
        timestep_indices=torch.tensor([VIDEO] * 2 + [AUDIO] * 4 + [VIDEO] * 10),
        text_indices=torch.arange(2),
        audio_indices=torch.arange(2, 6),
        video_indices=torch.arange(6, 16),
        num_tokens=16,
        num_dense_tokens=6,
    )
    text = randn(2, transformer.context_embedder.in_features)
    video, audio = randn(10, 4 * config["in_channels"]), randn(4, config["audio_in_channels"])
    sequence = transformer.embed_sequence(layout, text, video, audio, LoraState())
    conditioning = transformer.embed_timesteps(torch.tensor([0.3, 0.5, 0.999, 1.0]), LoraState())
    return partial(transformer, sequence, video, audio, conditioning)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_block_fn_runs_each_block(transformer, predict):
    block_indices = []

    def record_block(block_index, *arguments):
        block_indices.append(block_index)
        return transformer.run_block(block_index, *arguments)

    assert_identical(predict(ForwardContext(block_fn=record_block)), predict())
    assert block_indices == list(range(NUM_BLOCKS))


def test_stack_wrapper_can_skip_blocks(predict):
    outputs = []

    def reuse_first_output(run_blocks, *tensors):
        if not outputs:
            outputs.append(run_blocks(*tensors))
        return outputs[0]

    expected = predict(ForwardContext(stack_wrapper=reuse_first_output))
    context = ForwardContext(stack_wrapper=reuse_first_output, block_fn=lambda *_: pytest.fail("a block ran"))
    assert_identical(predict(context), expected)


def test_keep_ratio_makes_every_block_sparse(predict):
    dense_token_counts = []

    def record_attention(block, qkv, cos, sin, metadata):
        dense_token_counts.append(int(metadata[1]))
        return Block.attend(block, qkv, cos, sin, metadata)

    predict(ForwardContext(keep_ratio=0.5, attention_fn=record_attention))
    assert dense_token_counts == [6] * 6


def test_kv_cache_rejects_other_attention():
    with pytest.raises(ValueError, match="kv_cache"):
        ForwardContext(keep_ratio=0.5, kv_cache=KVCacheView(torch.zeros(1), torch.zeros(1), []))


def test_copy_with_backend_shares_parameters(transformer):
    block, backend = transformer.get_block(0), KernelBackend(masks_padding=True)
    clone = copy_with_backend(block, backend)
    assert {module.backend for module in clone.modules()} == {backend}
    assert {module.backend for module in block.modules()} == {REFERENCE_BACKEND}
    assert clone.qkv.weight is block.qkv.weight


def test_linear_without_lora_factors_has_rank_zero(transformer):
    block = transformer.get_block(0)
    factors = torch.ones(3, block.out.in_features), torch.ones(block.out.out_features, 3)
    audio_only_gains = {"attn.to_out.0": torch.tensor([[0.0, 1.0]] * 3)}
    weights = block.pack_lora({"attn.to_out.0": factors}, torch.device("cpu"), audio_only_gains)
    operands = block.make_lora_operands(*weights, torch.zeros(4, dtype=torch.int32))
    assert [operand.rank.tolist() for operand in operands] == [[0], [3], [0], [0]]
    assert {operand.rank.dtype for operand in operands} == {torch.int32}
