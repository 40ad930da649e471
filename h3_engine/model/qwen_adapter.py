"""The adapter for the internals of transformers' Qwen3-VL: its submodule names and its layers' call signature."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import Qwen3VLConfig, Qwen3VLModel


class _DecoderLayerAdapter(nn.Module):
    """Gives a `layer(hidden, cos, sin)` the signature of transformers' decoder layer."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.call_layer = layer.__call__  # not a submodule, or its weights would be in the state dict twice

    def forward(self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        cos, sin = (x[0].chunk(2, dim=1)[0].contiguous() for x in position_embeddings)
        return self.call_layer(hidden[0], cos, sin)[None]


def parse_qwen_config(config: Mapping[str, Any]) -> Qwen3VLConfig:
    return Qwen3VLConfig.from_dict(copy.deepcopy(dict(config)))


def create_qwen_model(config: Mapping[str, Any], layers: Iterable[nn.Module], dtype: torch.dtype) -> Qwen3VLModel:
    """Create Qwen3-VL on the meta device, with `layers` as its decoder layers and without its final norm."""
    qwen_config = parse_qwen_config(config)
    qwen_config.text_config.num_hidden_layers = 0
    qwen_config._attn_implementation = "sdpa"
    with init_empty_weights():
        model = Qwen3VLModel(qwen_config)
    for parameter in model.parameters():  # `Module.to` would also cast the rotary frequencies, which must stay float32
        parameter.data = parameter.data.to(dtype)
    model.language_model.layers = nn.ModuleList(_DecoderLayerAdapter(layer) for layer in layers)
    model.language_model.norm = nn.Identity()
    return model
