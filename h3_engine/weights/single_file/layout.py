"""Maps the tensors of a single file, which have MiniMax's native names, to the released tensors of diffusers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from h3_engine.lora.targets import NATIVE_OUTER_LAYERS, NATIVE_STACK_NAMES
from h3_engine.weights.single_file.quantization import COMPANION_SUFFIXES

LATENT_STATISTICS = ("latents_mean", "latents_std")  # the config has them too
# The rotary frequencies follow from the config, the mask token is for training, and the last marks older fp8 files.
_UNUSED_TENSORS = ("rope.inv_freq", "decoder.mask_token", "scaled_fp8")
_FUSED_QKV = re.compile(r"\.attn\.(qkv_proj|to_qkv)\.")
_GATE_FIRST = re.compile(r"\.(mlp\.fc1|ff\.w1)\.")
_WEIGHT_NORM_LAYER = re.compile(r"(encoder|decoder)\..*\.weight")

_TRANSFORMER_RENAMES = {
    **{rf"^{re.escape(native)}\.": f"{name}." for name, native in NATIVE_STACK_NAMES.items()},
    **{rf"^{re.escape(native)}\.": f"{name}." for native, name in NATIVE_OUTER_LAYERS.items()},
    r"^final_layer\.norm\.": "norm_out.norm.",
    r"\.attn\.([qk])_norm\.": r".attn.norm_\1.",
    r"\.attn\.out_proj\.": ".attn.to_out.0.",
    r"\.mlp\.fc1\.": ".ff.net.0.proj.",
    r"\.mlp\.fc2\.": ".ff.net.2.",
}
_RENAMES: dict[str, dict[str, str]] = {
    "transformer": _TRANSFORMER_RENAMES,
    "transformer_ref": _TRANSFORMER_RENAMES,
    "text_encoder": {
        r"^model\.(layers|embed_tokens|norm)\.": r"model.language_model.\1.",
        r"^visual\.": "model.visual.",
    },
    "vae": {
        r"^encoder\.down\.(\d+)\.block\.": r"encoder.down_blocks.\1.resnets.",
        r"^encoder\.down\.(\d+)\.downsample\.": r"encoder.down_blocks.\1.downsamplers.0.",
        r"\.nin_shortcut\.": ".conv_shortcut.",
        r"^decoder\.x_embedder\.": "decoder.proj_in.",
        r"\.attn\.to_out\.(?!0\.)": ".attn.to_out.0.",
        r"\.ff\.w1\.": ".ff.net.0.proj.",
        r"\.ff\.w2\.": ".ff.net.2.",
    },
    "audio_vae": {},
}


class TensorView(NamedTuple):
    """The part of the file's tensor `key` that is one released tensor. The row fields are those of `LoraTarget`."""

    key: str
    qkv_index: int | None = None
    qkv_groups: int = 1
    gate_first: bool = False
    weight_norm_part: Literal["g", "v"] | None = None  # of a weight norm that the file has multiplied out


def has_fused_qkv(keys: Iterable[str]) -> bool:
    return any(map(_FUSED_QKV.search, keys))


def iter_tensor_views(
    component: str, keys: Iterable[str], config: Mapping[str, Any], is_interleaved: bool
) -> Iterator[tuple[str, TensorView]]:
    """Yield (released name, view) for the file's `keys`. An unknown key keeps its name, for the caller to reject.

    `is_interleaved` is a transformer's QKV order. The video VAE's QKV is always interleaved by head.
    """
    qkv_groups = config["num_attention_heads"] if is_interleaved else config.get("decoder_num_attention_heads", 1)
    keys = dict.fromkeys(keys)
    for key in keys:
        layer, _, suffix = key.rpartition(".")
        if key in (*_UNUSED_TENSORS, *LATENT_STATISTICS) or (
            suffix in COMPANION_SUFFIXES and f"{layer}.weight" in keys
        ):
            continue
        name = key
        for pattern, replacement in _RENAMES[component].items():
            name = re.sub(pattern, replacement, name)
        if _FUSED_QKV.search(key):
            for index, letter in enumerate("qkv"):
                yield _FUSED_QKV.sub(f".attn.to_{letter}.", name), TensorView(key, index, qkv_groups)
        elif component == "audio_vae" and _WEIGHT_NORM_LAYER.fullmatch(key):
            yield f"{name}_g", TensorView(key, weight_norm_part="g")
            yield f"{name}_v", TensorView(key, weight_norm_part="v")
        else:
            yield name, TensorView(key, gate_first=bool(_GATE_FIRST.search(key)))
