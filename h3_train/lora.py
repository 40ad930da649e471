"""A trainable LoRA. It is an argument of a forward, not a submodule, so an unused one has no cost and no gradient."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from h3_engine.errors import InputError
from h3_engine.lora.loader import read_adapter
from h3_engine.lora.targets import get_linear_shapes
from h3_engine.model.block import DIFFUSERS_LINEARS, LoraWeights
from h3_engine.model.transformer import LoraState, Transformer
from h3_engine.utils.atomic_files import write_atomically
from h3_engine.utils.checksums import CHECKSUM_METADATA, write_checksum
from h3_engine.utils.paths import get_display_name

METADATA_KEY, METADATA_VERSION = "h3_train", 1
_COMFYUI_LINEARS = {"qkv": "attn.qkv_proj", "out": "attn.out_proj", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


class LoraFactors(nn.Module):
    """`up @ down` is added to one fused linear's weight. Q, K and V are fused, so they share `down`."""

    def __init__(self, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.down = nn.Parameter(down)  # float32 (rank, in_features)
        self.up = nn.Parameter(up)  # float32 (out_features, rank)


class TrainableLora(nn.Module):
    def __init__(self, blocks: list[dict[str, LoraFactors]]) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(map(nn.ModuleDict, blocks))  # torch's containers have no item types

    @property
    def rank(self) -> int:
        return len(self.blocks[0]["qkv"].down)

    @property
    def device(self) -> torch.device:
        return self.blocks[0]["qkv"].down.device

    def get_pairs(self, block_index: int) -> dict[str, tuple[Tensor, Tensor]]:
        """Return a block's (down, up) pairs, keyed by diffusers' names for its linears."""
        block = self.blocks[block_index]
        return {
            linear: (block[name].down, up)
            for name, linears in DIFFUSERS_LINEARS.items()
            for linear, up in zip(linears, block[name].up.chunk(len(linears)), strict=True)
        }

    def pack_state(self, transformer: Transformer, frozen_state: LoraState | None = None) -> LoraState:
        """Pack the factors for a forward of `transformer`, stacked on those of `frozen_state`.

        With autograd enabled, the result supports one backward.
        """
        frozen_state = frozen_state or LoraState()
        block_weights = {}
        for index in range(len(self.blocks)):
            weights = transformer.get_block(index).pack_lora(self.get_pairs(index), self.device)
            if frozen := frozen_state.block_weights.get(index):
                a, b = torch.cat([frozen.a, weights.a]), torch.cat([frozen.b, weights.b])
                weights = LoraWeights(a, b, len(frozen.a) + weights.rank)
            block_weights[index] = weights
        return replace(frozen_state, block_weights=block_weights)


def pack_lora_state(lora: TrainableLora | None, transformer: Transformer) -> LoraState:
    """None selects the base model."""
    return LoraState() if lora is None else lora.pack_state(transformer)


def _iter_block_targets(config: Mapping[str, Any]) -> Iterator[dict[str, list[str]]]:
    """Yield, per block, the diffusers module names behind each fused linear."""
    for index in range(config["num_layers"]):
        yield {
            name: [f"transformer_blocks.{index}.{linear}" for linear in linears]
            for name, linears in DIFFUSERS_LINEARS.items()
        }


def init_lora(config: Mapping[str, Any], rank: int, generator: torch.Generator) -> TrainableLora:
    """Return a LoRA whose `up` matrices are zero, so that it does not change the model yet."""
    shapes = get_linear_shapes(config)

    def init_factors(linears: list[str]) -> LoraFactors:
        out_features, in_features = shapes[linears[0]]
        down = torch.randn(rank, in_features, generator=generator) * in_features**-0.5
        return LoraFactors(down, torch.zeros(out_features * len(linears), rank))

    blocks = _iter_block_targets(config)
    return TrainableLora([{name: init_factors(linears) for name, linears in block.items()} for block in blocks])


def load_lora(path: Path, config: Mapping[str, Any], transformer_name: str = "transformer") -> TrainableLora:
    """Load a file that targets exactly the trained modules, all with the same rank."""

    def make_error(problem: str) -> InputError:
        return InputError(f"{get_display_name(path)} {problem}; give a LoRA that h3 train wrote for this checkpoint.")

    adapter = read_adapter(path, transformer_name, config)
    blocks = list(_iter_block_targets(config))
    file_bytes = adapter.map_file()
    pairs = {target.name: target.get_factors(file_bytes) for target in adapter.targets}
    expected = {linear for block in blocks for linears in block.values() for linear in linears}
    if missing := expected - pairs.keys():
        raise make_error(f"has no weights for {min(missing)}")
    if unexpected := pairs.keys() - expected:
        raise make_error(f"targets {min(unexpected)}, which h3 train does not train")
    if len({len(down) for down, _ in pairs.values()}) > 1:
        raise make_error("has several ranks")

    def fuse_factors(linears: list[str]) -> LoraFactors:
        downs, ups = zip(*(pairs[linear] for linear in linears), strict=True)
        if not all(down.equal(downs[0]) for down in downs):
            raise make_error("has separate down matrices for Q, K and V")
        return LoraFactors(downs[0].clone(), torch.cat(ups))

    return TrainableLora([{name: fuse_factors(linears) for name, linears in block.items()} for block in blocks])


def save_lora(
    lora: TrainableLora, path: Path, metadata: Mapping[str, str], transformer_name: str = "transformer"
) -> None:
    """Write `lora` in diffusers' layout, with alpha equal to its rank."""
    pairs = {
        f"{transformer_name}.transformer_blocks.{index}.{linear}": pair
        for index in range(len(lora.blocks))
        for linear, pair in lora.get_pairs(index).items()
    }
    _write_pairs(pairs, path, {"alpha": str(lora.rank), **metadata})


def save_comfyui_lora(lora: TrainableLora, path: Path, metadata: Mapping[str, str], transformer_name: str) -> None:
    """Write `lora` with MiniMax's names: Q, K and V stay fused, and SwiGLU's gate precedes its value."""
    pairs = {
        f"diffusion_model.blocks.{index}.{_COMFYUI_LINEARS[name]}": (
            factors.down,
            factors.up.detach().cpu().roll(len(factors.up) // 2 if name == "fc1" else 0, dims=0),
        )
        for index, block in enumerate(lora.blocks)
        for name, factors in block.items()
    }
    # The names are the same for both transformers. This is the header entry that ai-toolkit tells them apart by.
    base_version = {"ss_base_model_version": "minimax_h3_ref2va"} if transformer_name == "transformer_ref" else {}
    _write_pairs(pairs, path, {**base_version, **metadata})


def _write_pairs(pairs: Mapping[str, tuple[Tensor, Tensor]], path: Path, metadata: Mapping[str, str]) -> None:
    tensors = {
        f"{module}.lora_{suffix}.weight": factor.detach().to("cpu", copy=True)
        for module, pair in pairs.items()
        for suffix, factor in zip("AB", pair, strict=True)
    }
    with write_atomically(path) as temp_path:
        save_file(tensors, temp_path, {"format": "pt", **metadata, **CHECKSUM_METADATA})
        write_checksum(temp_path)
