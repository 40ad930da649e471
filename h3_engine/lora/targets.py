"""The transformer's linear layers: their diffusers names, their shapes, and the names that trainers use."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from h3_engine.model.adaln_fold import NUM_MODALITIES
from h3_engine.model.adaln_table import OUTPUT_LAYER

ADALN = "adaln_proj.linear"
SWIGLU = "ff.net.0.proj"
HEADS = ("proj_out", "audio_proj_out")
AUDIO_LAYERS = ("audio_proj_in", "audio_proj_out")  # the linears that only audio tokens pass through
_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")

# "Native" names are those of MiniMax's own code, which ComfyUI and most trainers keep.
NATIVE_STACK_NAMES = {"transformer_blocks": "blocks", "token_refiner.refiner_blocks": "token_refiner.blocks"}
_NATIVE_BLOCK_LAYERS = {
    "attn.qkv_proj": _QKV,
    "attn.out_proj": ("attn.to_out.0",),
    "mlp.fc1": (SWIGLU,),
    "mlp.fc2": ("ff.net.2",),
    ADALN: (ADALN,),
    **{name: (name,) for name in _QKV},
    **{f"attn.{name[-1]}_proj": (name,) for name in _QKV},
}
NATIVE_OUTER_LAYERS = {
    "video_patch_proj": "proj_in",
    "audio_patch_proj": "audio_proj_in",
    "condition_proj": "context_embedder",
    "time_embedder.proj_in": "time_embedder.linear_1",
    "time_embedder.proj_out": "time_embedder.linear_2",
    "final_layer.adaln_proj.linear": "norm_out.linear",
    "final_layer.video_out": "proj_out",
    "final_layer.audio_out": "audio_proj_out",
}


class KeyAlias(NamedTuple):
    """What a module name in a LoRA file refers to."""

    layers: tuple[str, ...]  # diffusers names; three for a fused QKV
    is_native: bool


def _get_stack_depths(config: Mapping[str, Any]) -> dict[str, int]:
    return dict(zip(NATIVE_STACK_NAMES, (config["num_layers"], config["num_refiner_layers"]), strict=True))


def get_linear_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Return (out_features, in_features) of every linear layer, by its diffusers name."""
    hidden_size, ffn_dim, time_dim = config["hidden_size"], config["ffn_dim"], config["time_embed_dim"]
    inner_dim = config["num_attention_heads"] * config["attention_head_dim"]
    video_dim, audio_dim = config["in_channels"] * math.prod(config["patch_size"]), config["audio_in_channels"]
    block_shapes = {
        **dict.fromkeys(_QKV, (inner_dim, hidden_size)),
        "attn.to_out.0": (hidden_size, inner_dim),
        SWIGLU: (2 * ffn_dim, hidden_size),
        "ff.net.2": (hidden_size, ffn_dim),
    }
    shapes = {
        "proj_in": (hidden_size, video_dim),
        "audio_proj_in": (hidden_size, audio_dim),
        "context_embedder": (hidden_size, config["text_dim"]),
        "time_embedder.linear_1": (config["time_embed_hidden_dim"], config["freq_dim"]),
        "time_embedder.linear_2": (time_dim, config["time_embed_hidden_dim"]),
        "norm_out.linear": (2 * hidden_size, time_dim),
        "proj_out": (video_dim, hidden_size),
        "audio_proj_out": (audio_dim, hidden_size),
    }
    for stack, depth in _get_stack_depths(config).items():
        shapes |= {f"{stack}.{index}.{name}": shape for index in range(depth) for name, shape in block_shapes.items()}
    adaln_shape = (NUM_MODALITIES * 6 * hidden_size, time_dim)
    return shapes | {f"transformer_blocks.{index}.{ADALN}": adaln_shape for index in range(config["num_layers"])}


def get_key_aliases(config: Mapping[str, Any]) -> dict[str, KeyAlias]:
    """Return every module name that a file may use, with dots and with kohya's underscores."""
    shapes = get_linear_shapes(config)
    aliases = {name: KeyAlias((name,), is_native=False) for name in shapes}
    aliases |= {name: KeyAlias((layer,), is_native=True) for name, layer in NATIVE_OUTER_LAYERS.items()}
    for stack, depth in _get_stack_depths(config).items():
        for index in range(depth):
            block = f"{stack}.{index}"
            aliases[f"{block}.attn.to_qkv"] = KeyAlias(tuple(f"{block}.{name}" for name in _QKV), is_native=False)
            for native_name, names in _NATIVE_BLOCK_LAYERS.items():
                layers = tuple(f"{block}.{name}" for name in names)
                if layers[0] in shapes:  # the refiner has no AdaLN
                    aliases[f"{NATIVE_STACK_NAMES[stack]}.{index}.{native_name}"] = KeyAlias(layers, is_native=True)
    return aliases | {name.replace(".", "_"): alias for name, alias in aliases.items()}


def parse_block_layer(name: str) -> tuple[int, str] | None:
    """Return the block index and the layer's name within the block, or None for a layer outside the blocks."""
    match = re.fullmatch(r"transformer_blocks\.(\d+)\.(.+)", name)
    return (int(match[1]), match[2]) if match else None


def get_adaln_index(name: str) -> int | None:
    """Return an AdaLN layer's block index or OUTPUT_LAYER, and None for any other layer."""
    if get_layer_group(name) != "adaln":
        return None
    return block_layer[0] if (block_layer := parse_block_layer(name)) else OUTPUT_LAYER


def get_layer_group(name: str) -> str:
    """Return "adaln", "heads", "blocks", "refiner", "time_embedder" or "embedders" for a layer's diffusers name."""
    if name.endswith((ADALN, "norm_out.linear")):
        return "adaln"
    if name in HEADS:
        return "heads"
    groups = {"transformer_blocks": "blocks", "token_refiner": "refiner", "time_embedder": "time_embedder"}
    return groups.get(name.partition(".")[0], "embedders")
