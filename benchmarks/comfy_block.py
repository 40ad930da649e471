"""The transformer block built from comfy-kitchen's kernels, which are ComfyUI's.

It applies one modulation to all tokens, where a real block selects one per token, and has no LoRA.
"""

from collections.abc import Callable, Mapping

import comfy_kitchen as ck
import torch
from comfy_kitchen.tensor import TensorWiseINT8Layout
from torch import Tensor

SOL_BLOCK_SIZE = 64


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 values and the scale of each output channel."""
    values, parameters = TensorWiseINT8Layout.quantize(weight, per_channel=True, convrot=True)
    return values, parameters.scale.flatten()


def run_dense_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return ck.int8_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def run_sparse_attention(q: Tensor, k: Tensor, v: Tensor, num_dense_tokens: int, keep_ratio: float) -> Tensor:
    """`q`, `k` and `v` are (1, tokens, heads, head_dim), with the dense tokens first. This is Spark attention."""
    sink_blocks = [0, -(-num_dense_tokens // SOL_BLOCK_SIZE)]
    first_sparse = sink_blocks[1] * SOL_BLOCK_SIZE
    key_order_from = first_sparse if first_sparse < q.shape[1] else None
    return ck.sol_attn(
        q, k, v, topk_ratio=keep_ratio, sink_blocks=sink_blocks, sink_q=sink_blocks, key_order_from=key_order_from
    )


def make_block_call(
    weights: Mapping[str, Tensor],
    hidden: Tensor,
    modulation: Tensor,
    cos: Tensor,
    sin: Tensor,
    attention: Callable[[Tensor, Tensor, Tensor], Tensor],
    separate_scales: bool,
) -> Callable[[], Tensor]:
    """Return a call of the block. `weights` are unquantized, with our block's names.

    On Hopper, comfy-kitchen's fastest GEMM takes one scale per weight. `separate_scales` uses that GEMM without losing
    accuracy, by applying the per-channel scales in a separate kernel.
    """
    value_weight, gate_weight = weights["fc1"].chunk(2)
    linears = {name: quantize_weight(weights[name]) for name in ("qkv", "out", "fc2")}
    linears["fc1"] = quantize_weight(torch.cat([gate_weight, value_weight]))
    shift1, scale1, gate1, shift2, scale2, gate2 = modulation[:, 0]
    gain1, gain2 = weights["norm1"] * (1 + scale1) - 1, weights["norm2"] * (1 + scale2) - 1
    rotations = torch.stack([cos, -sin, sin, cos], dim=-1).unflatten(-1, (2, 2))[None, :, None]
    unit_scale, head_dim = torch.ones(1, device=hidden.device), len(weights["norm_q"])
    # Eager broadcasting reaches only half of the memory bandwidth.
    scale_in_place = torch.compile(_scale_in_place, dynamic=True, disable=not hidden.is_cuda)
    add_gated = torch.compile(_add_gated, dynamic=True, disable=not hidden.is_cuda)

    def apply_linear(name: str, x: Tensor, residual: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        values, scale = linears[name]
        options = {"convrot": True, "input_act": "swiglu" if name == "fc2" else None, "out_dtype": hidden.dtype}
        if not separate_scales:
            return ck.int8_linear(x, values, scale, residual=residual, residual_scale=gate, **options)
        output = ck.int8_linear(x, values, unit_scale, **options)
        if residual is None or gate is None:
            scale_in_place(output, scale)
            return output
        return add_gated(residual, output, gate * scale)

    def run_block() -> Tensor:
        qkv = apply_linear("qkv", ck.rms_adaln(hidden, gain1, shift1, 1e-5))
        q, k, v = qkv.view(1, len(hidden), 3, -1, head_dim).unbind(2)
        ck.rms_rope_split_half_(q, k, rotations, weights["norm_q"], weights["norm_k"], 1e-5, 2 * cos.shape[1])
        residual = apply_linear("out", attention(q, k, v).reshape(len(hidden), -1), hidden, gate1)
        return apply_linear("fc2", apply_linear("fc1", ck.rms_adaln(residual, gain2, shift2, 1e-5)), residual, gate2)

    return run_block


def _scale_in_place(output: Tensor, scale: Tensor) -> None:
    output.mul_(scale)


def _add_gated(residual: Tensor, output: Tensor, gate: Tensor) -> Tensor:
    return (residual + output * gate).to(residual.dtype)
