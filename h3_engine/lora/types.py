"""Validated LoRAs. They are pickled with a plan, so they hold file offsets instead of tensors."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from h3_engine.schema.stream_config import StreamConfig
from h3_engine.utils.fingerprints import FileFingerprint


class TensorInfo(NamedTuple):
    """The dtype, shape and byte range of a tensor in a safetensors file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int

    def read_tensor(self, file_bytes: Tensor) -> Tensor:
        """Return the tensor. `file_bytes` is the entire file as uint8, on any device."""
        tensor_bytes = file_bytes[self.start : self.stop]
        if self.start % self.dtype.itemsize:  # the format does not guarantee alignment
            tensor_bytes = tensor_bytes.clone()
        return tensor_bytes.view(self.dtype).view(self.shape)


class LoraTarget(NamedTuple):
    """The low-rank update that a file applies to one linear layer of diffusers' transformer."""

    name: str  # the layer's name in diffusers
    down: TensorInfo
    up: TensorInfo
    scale: float  # alpha / rank
    rank_range: range  # the rank indices of the stored pair that affect this layer
    qkv_index: int | None = None  # 0, 1 or 2 if the stored pair is a fused QKV
    qkv_groups: int = 1  # how often a fused QKV repeats q, k, v: once, or once per head
    gate_first: bool = False  # whether the SwiGLU halves are swapped relative to diffusers

    def get_views(self, file_bytes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unscaled (rank, in_features) and (out_features, rank) factors, in diffusers' row order."""
        ranks = slice(self.rank_range.start, self.rank_range.stop)
        down, up = self.down.read_tensor(file_bytes)[ranks], self.up.read_tensor(file_bytes)[:, ranks]
        return down, select_rows(up, self.qkv_index, self.qkv_groups, self.gate_first)

    def get_factors(self, file_bytes: Tensor, strength: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return float32 (down, up) such that `up @ down` is the weight update."""
        down, up = self.get_views(file_bytes)
        return down.float(), up.float() * (self.scale * strength)


class Replacement(NamedTuple):
    """A whole tensor that takes the place of a parameter."""

    layer: str  # the layer's name in diffusers
    parameter: str  # "weight" or "bias"
    tensor_info: TensorInfo


@dataclass(frozen=True)
class Adapter:
    """A LoRA file, matched to the layers of one transformer."""

    path: Path
    fingerprint: FileFingerprint
    sha256: str
    targets: tuple[LoraTarget, ...]
    layout: str  # a description for the report
    alpha_origin: str  # where alpha was found, for the report
    stream_config: StreamConfig | None = None  # what a causal adapter was trained for
    few_step_config: StreamConfig | None = None  # how to sample an adapter that `h3 train` distilled for clips
    adaln_width: int | None = None  # `in_features` of its AdaLN factors, if it has any
    base_transformer: str | None = None  # the transformer that it was trained on, if the file names one
    is_zero: bool = False  # whether every up matrix is zero, as before training
    replacements: tuple[Replacement, ...] = ()

    def is_file_unchanged(self) -> bool:
        """Return whether the file is still the one whose offsets were validated."""
        try:
            return FileFingerprint.from_path(self.path) == self.fingerprint
        except OSError:
            return False

    def map_file(self) -> Tensor:
        return map_file(self.path, self.fingerprint.size)


@dataclass(frozen=True)
class ActiveLora:
    """An adapter with the strength at which it is applied."""

    name: str  # for messages and reports; never a local path
    adapter: Adapter
    strength: float
    preset: str | None = None  # the preset that added it
    audio_strength: float | None = None  # on audio tokens; None uses `strength`
    adaln_table: Path | None = None  # the input of its AdaLN factors, if that is not the model's

    @property
    def strengths(self) -> tuple[float, float]:
        """The strength on video and text tokens, and on audio tokens."""
        return self.strength, self.strength if self.audio_strength is None else self.audio_strength

    @property
    def is_enabled(self) -> bool:
        return any(self.strengths)


@dataclass(frozen=True)
class LoraSet:
    """All LoRAs of one request, with their device memory requirements."""

    transformer: str
    loras: tuple[ActiveLora, ...]
    fold_digest: str | None  # of the extra AdaLN fold that they need
    resident_bytes: int  # of the packed weights
    packing_bytes: int  # additional, while they are being packed
    bytes_per_token: int  # of activations

    def get_peak_bytes(self, seq_len: int, working_bytes: int, is_packed: bool = False) -> int:
        """Return the memory to allocate for a run that needs `working_bytes` without LoRAs. Packing precedes it."""
        run_bytes = working_bytes + seq_len * self.bytes_per_token
        return run_bytes if is_packed else self.resident_bytes + max(self.packing_bytes, run_bytes)


def select_rows(tensor: Tensor, qkv_index: int | None, qkv_groups: int, gate_first: bool) -> Tensor:
    """Return one diffusers layer's rows of a fused `tensor`. See the fields of `LoraTarget` for the arguments."""
    if qkv_index is not None:
        tensor = tensor.unflatten(0, (qkv_groups, 3, -1))[:, qkv_index].flatten(0, 1)
    return tensor.roll(len(tensor) // 2, 0) if gate_first else tensor


def map_file(path: Path, size: int) -> Tensor:
    """Memory-map the first `size` bytes of `path` as uint8."""
    return torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8)
