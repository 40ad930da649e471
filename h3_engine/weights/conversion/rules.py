"""Rules that compute each stored tensor from released tensors. Each needs few inputs, so shards can be streamed."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3_engine.model.adaln_fold import fit_basis, fold_weight
from h3_engine.model.adaln_table import TABLE_NAME, is_pruned
from h3_engine.model.block import DIFFUSERS_LINEARS
from h3_engine.model.linear import FusedLinear
from h3_engine.model.text_encoder import NUM_LAYERS, TextEncoder
from h3_engine.model.transformer import Transformer
from h3_engine.model.video_vae import VideoAutoencoder
from h3_engine.model.window_decoder import LightDecoder, PixelHead

BASIS_KEY = "fold.basis"
TIME_EMBEDDER_LINEARS = ("time_embedder.linear_1", "time_embedder.linear_2")
TIME_EMBEDDER_KEYS = tuple(f"{layer}.{kind}" for layer in TIME_EMBEDDER_LINEARS for kind in ("weight", "bias"))


@dataclass(frozen=True)
class ConversionRule:
    source_names: tuple[str, ...]  # released tensor names
    output_names: tuple[str, ...]  # stored tensor names
    convert: Callable[..., tuple[Tensor, ...]]  # (*sources, *dependencies) -> outputs
    dependencies: tuple[str, ...] = ()  # outputs of earlier rules


@dataclass(frozen=True)
class _BlockKeyMap:
    """The released names of a block's tensors, keyed by the block's attribute names."""

    prefix: str
    linears: Mapping[str, tuple[str, ...]]  # several released layers are concatenated into one
    vectors: Mapping[str, str]


_NORMS = {"norm1": "norm1.weight", "norm2": "norm2.weight"}
_DECODER_VECTORS = _NORMS | {"scale1": "scale1", "scale2": "scale2"}
_WINDOW_BLOCK_KEY_MAP = _BlockKeyMap(
    "blocks", {"qkv": ("attn.to_qkv",), "out": ("attn.to_out",), "fc1": ("ff.w1",), "fc2": ("ff.w2",)}, _DECODER_VECTORS
)
_BLOCK_KEY_MAPS: dict[type, _BlockKeyMap] = {
    Transformer: _BlockKeyMap(
        "transformer_blocks",
        DIFFUSERS_LINEARS,
        _NORMS | {"norm_q": "attn.norm_q.weight", "norm_k": "attn.norm_k.weight"},
    ),
    VideoAutoencoder: _BlockKeyMap("decoder.transformer_blocks", DIFFUSERS_LINEARS, _DECODER_VECTORS),
    LightDecoder: _WINDOW_BLOCK_KEY_MAP,
    PixelHead: _WINDOW_BLOCK_KEY_MAP,
    TextEncoder: _BlockKeyMap(
        "model.language_model.layers",
        {
            "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "out": ("self_attn.o_proj",),
            "fc1": ("mlp.up_proj", "mlp.gate_proj"),
            "fc2": ("mlp.down_proj",),
        },
        {
            "norm1": "input_layernorm.weight",
            "norm2": "post_attention_layernorm.weight",
            "norm_q": "self_attn.q_norm.weight",
            "norm_k": "self_attn.k_norm.weight",
        },
    ),
}


def get_conversion_rules(module: nn.Module) -> list[ConversionRule]:
    """Return rules that together produce every tensor of `module.state_dict()` exactly once."""
    expected = module.state_dict()
    rules: list[ConversionRule] = []

    def make_copy_rule(output_name: str, *source_names: str) -> ConversionRule:
        return ConversionRule(source_names, (output_name,), partial(_concatenate_tensors, expected[output_name].dtype))

    if isinstance(module, Transformer):
        if is_pruned(module.config):
            rules.append(ConversionRule((TABLE_NAME,), (BASIS_KEY,), lambda table: (torch.eye(table.shape[1]),)))
        else:
            rules.append(ConversionRule(TIME_EMBEDDER_KEYS, (BASIS_KEY,), partial(_compute_basis, module)))
        for index in range(len(module.blocks)):
            source, output = f"transformer_blocks.{index}.adaln_proj.linear", f"fold.projections.{index}"
            rules.append(ConversionRule((f"{source}.weight",), (f"{output}.weight",), _fold_adaln, (BASIS_KEY,)))
            rules.append(make_copy_rule(f"{output}.bias", f"{source}.bias"))

    if key_map := _BLOCK_KEY_MAPS.get(type(module)):
        for index, block in enumerate(module.get_submodule("blocks").children()):
            source, output = f"{key_map.prefix}.{index}", f"blocks.{index}"
            rules += [make_copy_rule(f"{output}.{name}", f"{source}.{key}") for name, key in key_map.vectors.items()]
            for name, source_layers in key_map.linears.items():
                layer: FusedLinear = getattr(block, name)
                packed_keys = tuple(key for key in layer.state_dict() if key != "bias")
                source_names = tuple(f"{source}.{source_layer}.weight" for source_layer in source_layers)
                output_names = tuple(f"{output}.{name}.{key}" for key in packed_keys)
                rules.append(ConversionRule(source_names, output_names, partial(_pack_weights, layer, packed_keys)))
                if layer.bias is not None:
                    bias_names = (f"{source}.{source_layer}.bias" for source_layer in source_layers)
                    rules.append(make_copy_rule(f"{output}.{name}.bias", *bias_names))

    covered = {name for rule in rules for name in rule.output_names}
    wrapper_prefix = "model." if isinstance(module, VideoAutoencoder) else ""
    return rules + [make_copy_rule(name, name.removeprefix(wrapper_prefix)) for name in expected if name not in covered]


def is_unused_tensor(module: nn.Module, source_name: str) -> bool:
    """Return whether a released tensor is skipped on purpose: the text encoder after the layer that H3 reads."""
    if not isinstance(module, TextEncoder):
        return False
    if match := re.match(r"model\.language_model\.layers\.(\d+)\.", source_name):
        return int(match[1]) >= NUM_LAYERS
    return source_name in ("lm_head.weight", "model.language_model.norm.weight")


def _concatenate_tensors(dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor]:
    return (torch.cat(tensors).to(dtype),)


def _pack_weights(layer: FusedLinear, keys: tuple[str, ...], *weights: Tensor) -> tuple[Tensor, ...]:
    packed = layer.pack_weight(torch.cat(weights))
    return tuple(packed[key].contiguous() for key in keys)


def compute_time_embedding(time_proj: nn.Module, embedder_tensors: Sequence[Tensor], timesteps: Tensor) -> Tensor:
    """Return `silu(temb)` in float32. `embedder_tensors` are those of TIME_EMBEDDER_KEYS."""
    weight1, bias1, weight2, bias2 = (tensor.float() for tensor in embedder_tensors)
    sinusoids = time_proj(timesteps.to(weight1.device))
    return F.silu(F.linear(F.silu(F.linear(sinusoids, weight1, bias1)), weight2, bias2))


def _compute_basis(transformer: Transformer, *embedder_tensors: Tensor) -> tuple[Tensor]:
    embed_timesteps = partial(compute_time_embedding, transformer.time_proj, embedder_tensors)
    return (fit_basis(embed_timesteps, transformer.fold.basis.shape[0]),)


def _fold_adaln(weight: Tensor, basis: Tensor) -> tuple[Tensor]:
    return (fold_weight(weight, basis),)
