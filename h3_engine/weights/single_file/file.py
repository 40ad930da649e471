"""One component in one file, read as if it held the released tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from h3_engine.errors import CheckpointError
from h3_engine.lora.header import Header
from h3_engine.lora.types import select_rows
from h3_engine.model.adaln_table import MAX_TABLE_WIDTH, TABLE_NAME
from h3_engine.weights.single_file.layout import LATENT_STATISTICS, TensorView, iter_tensor_views
from h3_engine.weights.single_file.quantization import StoredWeight, get_weight_shape, read_formats, read_stored_weight
from h3_engine.weights.tensor_file import TensorFile

# The files of the pruned int8 release, in the repo COMFY_RELEASE.
RELEASE_FILES = {
    "transformer": "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors",
    "transformer_ref": "diffusion_models/minimax_h3_ref2va_pruned_int8_convrot.safetensors",
    "text_encoder": "text_encoders/qwen3vl_32b_minimax_h3_int8_convrot.safetensors",
    "vae": "vae/minimax_h3_video_vae_fp16.safetensors",
    "audio_vae": "vae/minimax_h3_audio_vae_fp32.safetensors",
}
_WRAPPER_PREFIX = re.compile(r"^(model\.)?diffusion_model\.")
_STATISTICS_TOLERANCE = 0.01  # they may be stored in bfloat16


def strip_wrapper_prefix(key: str) -> str:
    """Remove what ComfyUI puts before a transformer's keys when it saves a checkpoint."""
    return _WRAPPER_PREFIX.sub("", key)


@dataclass(frozen=True)
class SingleFile:
    component: str
    file: TensorFile
    header: Header
    config: Mapping[str, Any]  # the component's, from H3_MODEL_REPO
    is_interleaved: bool = False  # whether a transformer's fused QKV is ordered by head

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def table_shape(self) -> list[int] | None:
        """The shape of a pruned transformer's AdaLN table."""
        if (key := self._keys.get(TABLE_NAME)) is None:
            return None
        shape = list(self.header.tensors[key].shape)
        if len(shape) != 2 or shape[0] < 2 or not 0 < shape[1] <= MAX_TABLE_WIDTH:
            raise CheckpointError(f"{TABLE_NAME} in {self.name} has the shape {shape}, which is not supported.")
        return shape

    @cached_property
    def views(self) -> dict[str, TensorView]:
        """The views by released tensor name."""
        views = {}
        for name, view in iter_tensor_views(self.component, self._keys, self.config, self.is_interleaved):
            if name in views:
                raise CheckpointError(f"{self.name} holds {name} under two names; save it again in one layout.")
            views[name] = view._replace(key=self._keys[view.key])
        return views

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {strip_wrapper_prefix(key): key for key in self.header.tensors}

    @cached_property
    def _formats(self) -> dict[str, dict[str, Any]]:
        formats = {strip_wrapper_prefix(layer): x for layer, x in read_formats(self.file, self.header).items()}
        layers = {key.rpartition(".")[0] for key in self.header.tensors}
        return {layer: formats[name] for layer in layers if (name := strip_wrapper_prefix(layer)) in formats}

    def with_directory(self, directory: Path) -> "SingleFile":
        """Return the same file in `directory`, into which it was downloaded."""
        return self if directory == self.file.location else replace(self, file=TensorFile(directory, self.file.path))

    def check_contents(self) -> None:
        """Read the few small tensors that say whether the file is supported, and raise `CheckpointError` if not."""
        self._formats  # noqa: B018 (reading them validates them)
        for key in self.header.tensors.keys() & self.config.keys() & set(LATENT_STATISTICS):
            actual, expected = self.file.read_tensor(self.header.tensors[key]).float(), torch.tensor(self.config[key])
            if actual.shape != expected.shape or not (actual - expected).abs().max() <= _STATISTICS_TOLERANCE:
                raise CheckpointError(f"{key} in {self.name} differs from that in {self.component}/config.json.")

    def check_unchanged(self) -> None:
        """Raise `CheckpointError` if the local file has a new header, since the old byte ranges would be misread."""
        if self.file.read_header() != self.header:
            raise CheckpointError(f"{self.name} was replaced after this process opened it; start the process again.")

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the released tensor `name`."""
        view = self.views[name]
        shape = get_weight_shape(self.header, view.key)
        if view.weight_norm_part == "g":
            return (*shape[:1], *(1 for _ in shape[1:]))
        return shape if view.qkv_index is None or not shape or shape[0] % 3 else (shape[0] // 3, *shape[1:])

    def read_weight(self, name: str) -> StoredWeight:
        return self.read_weights([name])[name]

    def read_weights(self, names: Sequence[str]) -> dict[str, StoredWeight]:
        """Return the released tensors `names`, still quantized."""
        if missing := [name for name in names if name not in self.views]:
            raise CheckpointError(f"{self.name} lacks the tensor {missing[0]}.")
        views = {name: self.views[name] for name in names}
        keys = {view.key for view in views.values()}
        stored = {key: read_stored_weight(self.file, self.header, self._formats, key) for key in keys}
        return {name: _apply_view(view, stored[view.key]) for name, view in views.items()}


def _apply_view(view: TensorView, weight: StoredWeight) -> StoredWeight:
    if view.weight_norm_part:
        values = weight.dequantize().float()
        norm = torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)), keepdim=True)
        # Weight norm divides `v` by its norm, so a row of zeros needs another direction.
        return StoredWeight(norm if view.weight_norm_part == "g" else values.where(norm > 0, 1.0))
    return weight.map_rows(
        partial(select_rows, qkv_index=view.qkv_index, qkv_groups=view.qkv_groups, gate_first=view.gate_first)
    )
