"""Converts a transformer that diffusers has loaded, with its active LoRAs merged."""

from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3AttnProcessor
from torch import Tensor, nn

from h3_engine.errors import InputError
from h3_engine.kernels.backend import KernelBackend
from h3_engine.model.registry import create_empty_component
from h3_engine.model.transformer import Transformer
from h3_engine.settings import Precision
from h3_engine.weights.conversion.rules import BASIS_KEY, TIME_EMBEDDER_LINEARS, get_conversion_rules
from h3_engine.weights.folds import get_adaptive_rank_rules, resize_fold

_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_convertible(name: str, upstream: Any) -> None:
    """Raise InputError if the component `name` does anything that its conversion would not."""
    if reason := _find_unsupported_feature(upstream):
        raise InputError(f"accelerate_pipeline cannot convert {name}, because {reason}.", param="pipe")


def _find_unsupported_feature(upstream: Any) -> str | None:
    if type(upstream) is not MiniMaxH3Transformer3DModel:
        return f"it is a {type(upstream).__name__}; pass the pipeline with diffusers' own, uncompiled transformer"
    if upstream.is_cache_enabled:
        return "it has a step cache; call disable_cache() first"
    for path, module in upstream.named_modules():
        # The model itself may have the hook of automatic CPU offloading, which moves it as a whole.
        has_forward = "forward" in vars(module) and (path or not hasattr(module, "_hf_hook"))
        if has_forward or (path and (module._forward_hooks or module._forward_pre_hooks)):
            return (
                f"{path or 'it'} has a hook or a replaced forward; load it without a device map, group offloading, "
                "parallelism or compiled blocks"
            )
        if hasattr(module, "processor") and type(module.processor) is not MiniMaxH3AttnProcessor:
            return f"{path} has the attention processor {type(module.processor).__name__}; keep the default one"
        if getattr(module, "fused_projections", False):
            return "its QKV projections are fused; call unfuse_qkv_projections() first"
        if hasattr(module, "base_layer") and not _is_plain_lora(module):
            return f"{path} has an adapter that is not a plain LoRA; call fuse_lora() and unload_lora_weights() first"
    for path, parameter in upstream.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.dtype not in _PLAIN_DTYPES or parameter.is_meta:
            return f"{path} is quantized, sharded or not loaded; load it in bfloat16, and choose H3_QUANT instead"
    return None


def _is_plain_lora(layer: Any) -> bool:
    return hasattr(layer, "lora_A") and not layer.lora_variant and not any(layer.lora_bias.values())


@torch.no_grad()
def convert_loaded_transformer(
    upstream: Any, precision: Precision, backend: KernelBackend, compute_device: torch.device | None = None
) -> Transformer:
    """Return our transformer on the device of `upstream`, whose weights are freed as they are converted.

    `compute_device` is where each weight is converted; the default is where it is.
    """
    device = upstream.device
    config = {key: x for key, x in upstream.config.items() if not key.startswith("_")}
    model = create_empty_component("transformer", config, precision, backend)
    assert isinstance(model, Transformer)
    adapts_time = any(hasattr(upstream.get_submodule(name), "base_layer") for name in TIME_EMBEDDER_LINEARS)
    rules = get_adaptive_rank_rules(model) if adapts_time else get_conversion_rules(model)
    tensors: dict[str, Tensor] = {}
    for rule in rules:  # the basis comes first, so a time embedding that does not fit leaves `upstream` intact
        rule_device = torch.device("cpu") if BASIS_KEY in rule.output_names else compute_device or device
        sources = (_read_merged_tensor(upstream, name, rule_device) for name in rule.source_names)
        outputs = rule.convert(*sources, *(tensors[name].to(rule_device) for name in rule.dependencies))
        tensors.update(zip(rule.output_names, (output.to(device) for output in outputs), strict=True))
        for layer_name, _, key in (name.rpartition(".") for name in rule.source_names):
            if layer_name.startswith("transformer_blocks.") and key == "weight":
                layer = upstream.get_submodule(layer_name)
                getattr(layer, "base_layer", layer).weight = None
    if adapts_time:
        resize_fold(model.fold, len(tensors[BASIS_KEY]))
    model.load_state_dict(tensors, assign=True)
    return model.to(device).requires_grad_(False)


def _read_merged_tensor(upstream: Any, name: str, device: torch.device) -> Tensor:
    layer_name, _, key = name.rpartition(".")
    layer = upstream.get_submodule(layer_name)
    tensor = getattr(getattr(layer, "base_layer", layer), key).detach().to(device)
    if key != "weight" or not hasattr(layer, "base_layer") or layer.disable_adapters or layer.merged:
        return tensor
    for adapter in (name for name in layer.active_adapters if name in layer.lora_A):
        up, down = (matrices[adapter].weight.to(device, torch.float32) for matrices in (layer.lora_B, layer.lora_A))
        tensor = torch.addmm(tensor.float(), up, down, alpha=layer.scaling[adapter])
    return tensor
