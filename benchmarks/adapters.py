"""Random LoRAs of any size, and the time that it takes to switch to one."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import h3_core
from h3_engine.lora.targets import get_layer_group, get_linear_shapes, parse_block_layer
from h3_engine.model.adaln_table import PUBLISHED_TABLE_WIDTH
from h3_engine.model.block import DIFFUSERS_LINEARS


def write_random_adapter(path: Path, config: Mapping[str, Any], rank: int, adaln_rank: int = 16, seed: int = 0) -> Path:
    """Write a bf16 LoRA for the layers that the turbo preset's targets. At the released sizes, rank 128 is 1.54 GB."""
    ranks = {"blocks": rank, "refiner": rank, "adaln": adaln_rank}
    shapes = {}
    for target, (out_features, in_features) in get_linear_shapes(config).items():
        if layer_rank := ranks.get(get_layer_group(target), 0):
            shapes[f"transformer.{target}.lora_A.weight"] = torch.Size((layer_rank, in_features))
            shapes[f"transformer.{target}.lora_B.weight"] = torch.Size((out_features, layer_rank))
    return _write_random_tensors(path, shapes, seed)


def write_random_pi_h3_adapter(path: Path, config: Mapping[str, Any], rank: int = 64) -> Path:
    """Write the tensors of pi-H3 1.5's adapters: a LoRA on three linears of each block, and the replaced layers."""
    shapes = {"norm_out.norm.weight": torch.Size((config["hidden_size"],))}
    for layer, (out_features, in_features) in get_linear_shapes(config).items():
        group = get_layer_group(layer)
        if group == "blocks" and not layer.endswith(DIFFUSERS_LINEARS["qkv"]):
            shapes[f"{layer}.lora_A.weight"] = torch.Size((rank, in_features))
            shapes[f"{layer}.lora_B.weight"] = torch.Size((out_features, rank))
        elif group in ("adaln", "heads"):
            shapes[f"{layer}.weight"] = torch.Size(
                (out_features, in_features if group == "heads" else PUBLISHED_TABLE_WIDTH)
            )
            if parse_block_layer(layer) is None:
                shapes[f"{layer}.bias"] = torch.Size((out_features,))
    return _write_random_tensors(path, shapes, 0)


def _write_random_tensors(path: Path, shapes: Mapping[str, torch.Size], seed: int) -> Path:
    # Each matrix is a shifted slice of one random vector: sampling them all would take longer than writing them.
    size = max(shape.numel() for shape in shapes.values()) + len(shapes)
    values = (0.005 * torch.randn(size, generator=torch.Generator().manual_seed(seed))).bfloat16()
    slices = enumerate(shapes.items())
    save_file({key: values[start:][: shape.numel()].view(shape).clone() for start, (key, shape) in slices}, path)
    return path


@torch.no_grad()
def switch_seconds(model: h3_core.Model, plan: h3_core.Plan) -> tuple[float, float]:
    """Return the seconds to activate the plan's LoRAs: after a request with other LoRAs, and with the same ones."""
    engine = model.engine
    synchronize = torch.get_device_module(engine.device).synchronize

    def time_activation() -> float:
        synchronize()
        started = time.perf_counter()
        with engine.lora_manager.activate(plan.transformer, plan.sampling.loras):
            synchronize()
            return time.perf_counter() - started

    engine.lora_manager.free_packed_loras()
    engine.weights.settle()
    return time_activation(), time_activation()
