"""Qwen3-VL up to the hidden state that H3 reads: transformers' vision tower and positions around fused layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from h3_engine.errors import CheckpointError
from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.kernels.linear_methods import WeightOnlyInt8LinearMethod, get_activation_dtype, get_linear_method
from h3_engine.kernels.operands import Norm, Residual
from h3_engine.kernels.reference.sdpa import apply_norm_and_rope, compute_sdpa
from h3_engine.model.linear import FusedLinear, create_meta_parameter
from h3_engine.model.qwen_adapter import create_qwen_model, parse_qwen_config
from h3_engine.settings import Precision

NUM_LAYERS = 50  # H3 conditions on hidden_states[50], so the later layers, the final norm and the head are unused


@dataclass(frozen=True)
class PromptInputs:
    """A tokenized prompt: the labels and vision tokens of the references, then the user's text."""

    token_ids: Tensor  # int64 (tokens,)
    token_types: Tensor  # int64 (tokens,), the processor's mm_token_type_ids
    modalities: Tensor  # int64 (tokens,), each token's modality in the transformer
    vision_inputs: dict[str, Tensor]  # pixel values and grids, by Qwen3-VL's argument names


class TextEncoderLayer(nn.Module):
    def __init__(self, config: Any, precision: Precision, backend: KernelBackend = REFERENCE_BACKEND) -> None:
        super().__init__()
        hidden_size, self.head_dim, self.eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        self.qkv_head_counts = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        # A language model's activations have outliers, so only the weights are quantized.
        method = WeightOnlyInt8LinearMethod() if precision.is_quantized else get_linear_method(precision)
        dtype = get_activation_dtype(precision)
        self.dtype, self.backend = dtype, backend
        self.norm1, self.norm2 = (create_meta_parameter(hidden_size, dtype=dtype) for _ in range(2))
        self.norm_q, self.norm_k = (create_meta_parameter(self.head_dim, dtype=dtype) for _ in range(2))
        self.qkv = FusedLinear(hidden_size, sum(self.qkv_head_counts) * self.head_dim, method, dtype, backend)
        self.out = FusedLinear(config.num_attention_heads * self.head_dim, hidden_size, method, dtype, backend)
        self.fc1 = FusedLinear(hidden_size, 2 * config.intermediate_size, method, dtype, backend, swiglu=True)
        self.fc2 = FusedLinear(config.intermediate_size, hidden_size, method, dtype, backend)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`hidden` is (tokens, hidden_size); `cos` and `sin` are (tokens, head_dim / 2)."""
        qkv = self.qkv(hidden, Norm(self.eps, self.norm1[None]))
        q, k, v = qkv.unflatten(1, (-1, self.head_dim))[None].split(self.qkv_head_counts, dim=2)
        q = apply_norm_and_rope(q, self.norm_q, cos, sin, self.eps)
        k = apply_norm_and_rope(k, self.norm_k, cos, sin, self.eps)
        hidden = self.out(compute_sdpa(q, k, v, causal=True), residual=Residual(hidden))
        return self.fc2(self.fc1(hidden, Norm(self.eps, self.norm2[None])), residual=Residual(hidden))


class TextEncoder(nn.Module):
    def __init__(
        self, config: Mapping[str, Any], precision: Precision, backend: KernelBackend = REFERENCE_BACKEND
    ) -> None:
        super().__init__()
        text_config = parse_qwen_config(config).text_config
        if text_config.num_hidden_layers < NUM_LAYERS or text_config.attention_bias:
            raise CheckpointError(f"text_encoder is not H3's: it needs {NUM_LAYERS} layers and no attention bias.")
        if precision.is_quantized:
            precision = Precision.INT8  # the most accurate of the quantized precisions
        self.dtype = get_activation_dtype(precision)
        blocks = nn.ModuleList(TextEncoderLayer(text_config, precision, backend) for _ in range(NUM_LAYERS))
        self.model = create_qwen_model(config, blocks, self.dtype)
        self.blocks = blocks

    def forward(self, prompt_inputs: PromptInputs, device: torch.device) -> Tensor:
        """Return the prompt embeddings (tokens, hidden_size)."""
        output = self.model(
            input_ids=prompt_inputs.token_ids[None].to(device),
            mm_token_type_ids=prompt_inputs.token_types[None].to(device),
            use_cache=False,
            **{name: tensor.to(device) for name, tensor in prompt_inputs.vision_inputs.items()},
        )
        return output.last_hidden_state[0]
