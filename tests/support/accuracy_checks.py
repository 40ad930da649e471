"""The error bounds of 8-bit arithmetic, checked on the backend that a device selects."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from h3_engine.compilation.example_inputs import BlockSizes, copy_with_random_weights, make_block_inputs
from h3_engine.kernels.backend import select_backend
from h3_engine.kernels.linear_methods import Int8LinearMethod
from h3_engine.kernels.operands import LoraOperand, QKNorm
from h3_engine.kernels.reference.attention import make_attention_metadata
from h3_engine.kernels.reference.sdpa import compute_sdpa
from h3_engine.model.block import Block
from h3_engine.model.linear import FusedLinear
from h3_engine.sampling.params import DEFAULT_KEEP_RATIO
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_released_configs
from tests.support.measures import compute_relative_error
from tests.support.real_activations import capture_video_attention

MAX_LINEAR_ERROR = 0.015
MAX_DENSE_ATTENTION_ERROR = 0.025
# By layer: the error of sparse attention without regrouping (3D blocks and pooled means) at a keep ratio of 0.16.
FIXED_BLOCK_ERRORS = {"cuda": (0.056, 0.113, 0.168), "cpu": (0.048, 0.089, 0.155)}
IN_FEATURES = [5376, 7168, 14336]
OUTLIER_COUNTS = [0, 1, 8, 64]
LORA_STRENGTHS = [1e-6, 1, 1e3]


def measure_linear_error(x, weight, device):
    layer = FusedLinear(x.shape[1], len(weight), Int8LinearMethod(), torch.bfloat16, select_backend(device))
    layer.load_state_dict(layer.pack_weight(weight.to(device)), assign=True)
    x = x.bfloat16()
    return compute_relative_error(layer(x.to(device)), x.float() @ weight.T)


def check_linear_with_outliers(device, in_features, num_outliers):
    generator = torch.Generator().manual_seed(in_features + num_outliers)
    x, weight = (torch.randn(num_rows, in_features, generator=generator) for num_rows in (128, 256))
    x[:, torch.randperm(in_features, generator=generator)[:num_outliers]] *= 1000
    assert measure_linear_error(x, weight, device) <= MAX_LINEAR_ERROR


def check_lora_term(device, strength):
    """The first 128 outputs depend only on an adapter that is stacked with one a thousand times stronger."""
    config = get_released_configs()["transformer"] | {"hidden_size": 256, "num_attention_heads": 8, "ffn_dim": 256}
    block = copy_with_random_weights(Block(config, Precision.INT8, select_backend(device)), torch.device(device))
    block.out.weight.zero_()
    x, a, b = torch.randn(3, 1024, 1024, generator=torch.Generator().manual_seed(0))
    a, b = strength * a[:32], b[:256, :32]
    a[16:] *= 1000
    b[:128, 16:] = 0
    lora = LoraOperand(*block.pack_lora({"attn.to_out.0": (a, b)}, torch.device(device)), block.lora_columns[1])
    actual = block.out(x.to(device, torch.bfloat16), lora=lora)
    for columns in (slice(128), slice(128, None)):
        assert compute_relative_error(actual[:, columns], x @ a.T @ b[columns].T) <= MAX_LINEAR_ERROR


def _prepare_attention(q, k, v):
    """Return a norm that keeps the magnitude of the logits, the normed Q and K, and unquantized attention over them.

    The kernel normalizes each head, so every implementation is compared on normalized inputs.
    """
    gain = torch.full((128,), float(q.square().mean() * k.square().mean()) ** 0.25, device=q.device).bfloat16()
    q, k = (F.rms_norm(x.bfloat16().float(), (128,), gain.float(), 1e-5) for x in (q, k))
    return QKNorm(gain, gain, 1e-5), (q, k), compute_sdpa(q[None], k[None], v[None].bfloat16().float())


def _measure_peer_errors(q, k, v, implementations):
    _, normed, expected = _prepare_attention(q, k, v)
    heads = [x.bfloat16()[None] for x in (*normed, v)]
    return [compute_relative_error(attend(*heads).reshape(expected.shape), expected) for attend in implementations]


def _measure_attention_errors(q, k, v, num_dense):
    """Return the errors of dense and of sparse attention, after checking both on the dense tokens."""
    seq_len, device = len(q), q.device
    qk_norm, _, expected = _prepare_attention(q, k, v)
    qkv = torch.stack([q, k, v], 1).flatten(1).bfloat16()
    cos = torch.ones(seq_len, 48, dtype=torch.bfloat16, device=device)
    attend = partial(select_backend(device).attend, qkv, qk_norm, cos, 0 * cos, is_quantized=True)
    outputs = [attend(make_attention_metadata(seq_len, n, DEFAULT_KEEP_RATIO, device)) for n in (seq_len, num_dense)]
    dense_error, sparse_error = (compute_relative_error(x[:num_dense], expected[:num_dense]) for x in outputs)
    assert sparse_error <= 1.1 * dense_error  # not equal, since regrouped keys share other scales
    return [compute_relative_error(x, expected) for x in outputs]


def check_dense_attention_on_gaussian_inputs(device, seq_len):
    q, k, v = torch.randn(3, seq_len, 1, 128, generator=torch.Generator().manual_seed(0)).to(device)
    dense_error, _ = _measure_attention_errors(q, k, v, 200)
    assert dense_error <= MAX_DENSE_ATTENTION_ERROR


def check_attention_on_real_activations(device):
    """A CPU takes seconds per head, so it runs only one of each layer. The length is near the sparse threshold."""
    errors = [
        _measure_attention_errors(*(x if device == "cuda" else x[:, :1] for x in layer), 128)
        for layer in capture_video_attention(27, device)
    ]
    dense_errors, sparse_errors = zip(*errors, strict=True)
    assert max(dense_errors) <= MAX_DENSE_ATTENTION_ERROR
    assert sum(sparse_errors) <= 0.7 * sum(FIXED_BLOCK_ERRORS[device])


def check_attention_against_comfy_kitchen(layers):
    """`layers` holds (q, k, v) on a GPU; comfy-kitchen's dense and Spark kernels have no CPU implementation."""
    pytest.importorskip("comfy_kitchen")
    from benchmarks.comfy_block import run_dense_attention, run_sparse_attention

    peers = [run_dense_attention, partial(run_sparse_attention, num_dense_tokens=128, keep_ratio=DEFAULT_KEEP_RATIO)]
    for heads in layers:
        errors, peer_errors = _measure_attention_errors(*heads, 128), _measure_peer_errors(*heads, peers)
        print(f"dense and sparse: {errors}; comfy-kitchen: {peer_errors}")
        assert errors[0] <= 1.25 * peer_errors[0]
        assert errors[1] <= 1.15 * peer_errors[1]


def check_comfy_kitchen_block(device, separate_scales):
    """The benchmark's comfy-kitchen block computes the same function as `Block`."""
    pytest.importorskip("comfy_kitchen")
    from benchmarks.comfy_block import make_block_call, run_sparse_attention

    config = get_released_configs()["transformer"] | {"hidden_size": 256, "num_attention_heads": 2, "ffn_dim": 512}
    block = copy_with_random_weights(Block(config, Precision.BF16), torch.device(device))
    inputs = make_block_inputs(BlockSizes.from_block(block, 48), 1100, 1, torch.device(device))
    hidden, modulation, modulation_index, cos, sin, *other_inputs = inputs
    weights = {name.removesuffix(".weight"): tensor for name, tensor in block.state_dict().items()}
    attend = partial(run_sparse_attention, num_dense_tokens=1100, keep_ratio=DEFAULT_KEEP_RATIO)
    actual = make_block_call(weights, hidden, modulation, cos, sin, attend, separate_scales)()
    expected = block(hidden, modulation, 0 * modulation_index, cos, sin, *other_inputs)
    assert compute_relative_error(actual - hidden, expected - hidden) < 0.05
