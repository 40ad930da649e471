"""Writes one adapter in each trainer's layout, and merges it directly into diffusers' transformer.

Shapes come from diffusers' model and the conventions are implemented again, independently of the loader under test.
"""

import json
from functools import cache

import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import save_file

from tests.support import checkpoints

_NATIVE_OUTER = {
    "proj_in": "video_patch_proj",
    "audio_proj_in": "audio_patch_proj",
    "context_embedder": "condition_proj",
    "time_embedder.linear_1": "time_embedder.proj_in",
    "time_embedder.linear_2": "time_embedder.proj_out",
    "norm_out.linear": "final_layer.adaln_proj.linear",
    "proj_out": "final_layer.video_out",
    "audio_proj_out": "final_layer.audio_out",
}
_NATIVE_SEGMENTS = {
    "transformer_blocks": "blocks",
    "refiner_blocks": "blocks",
    "to_out.0": "out_proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
}


@cache
def get_reference_transformer():
    """Return diffusers' transformer for the miniature. It is cached, so do not modify it."""
    return MiniMaxH3Transformer3DModel.from_pretrained(str(checkpoints.get_miniature_directory() / "transformer"))


def sample_pairs(seed=0, rank=4, adaln_rank=None, time=False, only="", shared_qkv=True):
    """Return {diffusers name: (down, up)}, where `up @ down` is the weight update."""
    generator, pairs = torch.Generator().manual_seed(seed), {}
    for name, module in get_reference_transformer().named_modules():
        if isinstance(module, torch.nn.Linear) and only in name and (time or "time_embedder" not in name):
            layer_rank = adaln_rank if adaln_rank and name.endswith(".linear") else rank
            down = torch.randn(layer_rank, module.in_features, generator=generator) / layer_rank**0.5
            up = torch.randn(module.out_features, layer_rank, generator=generator) * 0.3 * module.weight.detach().std()
            if shared_qkv and name.endswith(("to_k", "to_v")):
                down = pairs[name[:-1] + "q"][0]
            pairs[name] = (down, up)
    return pairs


def merge_pairs(transformer, pairs, strength=1.0):
    with torch.no_grad():
        for name, (down, up) in pairs.items():
            transformer.get_submodule(name).weight += strength * up @ down


def swap_swiglu_halves(pairs):
    def swap_halves(up):
        value, gate = up.chunk(2)
        return torch.cat([gate, value])

    return {name: (down, swap_halves(up) if "ff.net.0" in name else up) for name, (down, up) in pairs.items()}


def get_native_name(layer):
    for diffusers_name, native_name in _NATIVE_SEGMENTS.items():
        layer = layer.replace(diffusers_name, native_name)
    return _NATIVE_OUTER.get(layer, layer)


def to_native_names(pairs, qkv="contiguous"):
    renamed = {}
    for name, pair in swap_swiglu_halves(pairs).items():
        renamed[get_native_name(name)] = pair
    if qkv == "split":
        return renamed
    for attention in [name.removesuffix("to_q") for name in renamed if name.endswith("to_q")]:
        downs, ups = zip(*(renamed.pop(f"{attention}to_{letter}") for letter in "qkv"), strict=True)
        heads = get_reference_transformer().config.num_attention_heads
        by_head = [rows for head in zip(*(up.chunk(heads) for up in ups), strict=True) for rows in head]
        renamed[f"{attention}qkv_proj"] = {
            "contiguous": (downs[0], torch.cat(ups)),
            "interleaved": (downs[0], torch.cat(by_head)),
            "diagonal": (torch.cat(downs), torch.block_diag(*ups)),
        }[qkv]
    return renamed


def to_state_dict(pairs, prefix="", infix="", kohya=False, flat=False, alpha=None, alpha_tensors=False):
    """Return LoRA tensors. `alpha`, a number or a function of the rank, is divided out of the weight update."""
    result = {}
    for name, (down, up) in pairs.items():
        module, rank = prefix + (name.replace(".", "_") if flat else name), len(down)
        layer_alpha = alpha(rank) if callable(alpha) else alpha or rank
        result[f"{module}.lora_{'down' if kohya else 'A'}{infix}.weight"] = down.clone()
        result[f"{module}.lora_{'up' if kohya else 'B'}{infix}.weight"] = up * rank / layer_alpha
        if alpha_tensors:
            result[f"{module}.alpha"] = torch.tensor(float(layer_alpha))
    return result


def save_lora(path, content, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: value.contiguous() for key, value in content.items()}, path, metadata)
    return path


def write_plain_lora(path, pairs):
    return save_lora(path, to_state_dict(pairs, "transformer."))


def _make_peft_config(pairs):
    """Return a config with scale 2 at the highest rank and alpha 3 at other ranks, and its alpha function."""
    main_rank = max(len(down) for down, _ in pairs.values())
    patterns = {"adaln_proj.linear": 3, "^norm_out.linear": 3} if len({len(d) for d, _ in pairs.values()}) > 1 else {}
    return {
        "r": main_rank,
        "lora_alpha": 2 * main_rank,
        "alpha_pattern": patterns,
    }, lambda rank: 2 * main_rank if rank == main_rank else 3


def write_layouts(directory, pairs):
    """Return {layout: path}. `pairs` may have a lower rank in the AdaLN layers."""
    peft, peft_alpha = _make_peft_config(pairs)
    peft_metadata = {"lora_adapter_metadata": json.dumps({f"transformer.{key}": value for key, value in peft.items()})}
    layer_alphas = {"alpha": lambda rank: rank / 2 + 1, "alpha_tensors": True}
    kohya = {"kohya": True, "flat": True, **layer_alphas}
    fused, interleaved = to_native_names(pairs), to_native_names(pairs, "interleaved")
    layouts = {
        "diffusers": (to_state_dict(pairs, "transformer."), None),
        "diffusers-settings": (to_state_dict(pairs, "transformer.", alpha=peft_alpha), peft_metadata),
        "diffusers-bare": (to_state_dict(pairs), None),
        "diffusers-alphas": (to_state_dict(pairs, "transformer.", **layer_alphas), None),
        "diffusers-default": (to_state_dict(pairs, "transformer.", ".default"), None),
        "peft": (to_state_dict(pairs, "base_model.model.", alpha=peft_alpha), None),
        "peft-default": (to_state_dict(pairs, "base_model.model.", ".default"), None),
        "simpletuner": (to_state_dict(swap_swiglu_halves(pairs), "transformer."), {"swiglu_gate_first": "true"}),
        "lightx2v-header": (to_state_dict(pairs, infix=".default"), {"alpha": str(peft["r"])}),
        "lightx2v-alphas": (to_state_dict(pairs, infix=".default", **layer_alphas), {"alpha": "128"}),
        "ai-toolkit": (to_state_dict(fused, "diffusion_model."), None),
        "comfyui": (to_state_dict(fused, "diffusion_model.", kohya=True, **layer_alphas), None),
        "comfyui-diagonal": (
            to_state_dict(to_native_names(pairs, "diagonal"), "diffusion_model.", **layer_alphas),
            None,
        ),
        "comfyui-diffusers-names": (to_state_dict(pairs, "diffusion_model."), None),
        "transformer-native-names": (to_state_dict(fused, "transformer."), None),
        "larryvrh": (to_state_dict(fused), None),
        "musubi": (to_state_dict(fused, "lora_unet_", **kohya), None),
        "kohya-split": (to_state_dict(to_native_names(pairs, "split"), "lora_unet_", **kohya), None),
        "kohya-diffusers-names": (to_state_dict(pairs, "lora_transformer_", **kohya), None),
        "diffsynth": (to_state_dict(interleaved, infix=".default"), None),
        "diffsynth-renamed": (to_state_dict(interleaved, "diffusion_model."), {"qkv_layout": "grouped"}),
        "taomate": ({key.removesuffix(".weight").lower(): x for key, x in to_state_dict(fused).items()}, None),
        "raven": (to_state_dict(fused, "base_model.model.dit."), None),
        "raven-default": (to_state_dict(fused, "base_model.model.dit.", ".default"), None),
    }
    files = {name: save_lora(directory / f"{name}.safetensors", *layout) for name, layout in layouts.items()}
    files["peft"] = files["peft"].rename(directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps(peft))
    return files
