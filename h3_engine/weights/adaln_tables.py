"""Finds the AdaLN input that an adapter was trained on, as a table over timesteps. See `model.adaln_table`.

Each table is read once from a few tensors of a large file, by range requests if that is on the Hub, and then cached.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from h3_engine.errors import CheckpointError, InputError
from h3_engine.lora.types import ActiveLora
from h3_engine.model.adaln_table import PUBLISHED_TABLE_WIDTH, TABLE_NAME, get_adaln_width, is_pruned
from h3_engine.model.transformer import Transformer
from h3_engine.settings import COMFY_RELEASE, RELEASED, Precision, Settings
from h3_engine.utils.atomic_files import translate_write_errors
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.utils.hub import KNOWN_REVISIONS, pin_repo
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.conversion.rules import TIME_EMBEDDER_KEYS, compute_time_embedding
from h3_engine.weights.conversion.shards import compute_component_fingerprint, read_shard_map
from h3_engine.weights.single_file.file import RELEASE_FILES
from h3_engine.weights.source import open_hub_checkpoint
from h3_engine.weights.store import is_intact_entry, write_store_file
from h3_engine.weights.tensor_file import TensorFile

_NUM_GRID_POINTS = 1025


def load_table(path: Path) -> Tensor:
    return load_file(path)[TABLE_NAME]


def attach_adaln_table(lora: ActiveLora, transformer: str, checkpoint: Checkpoint, settings: Settings) -> ActiveLora:
    """Return `lora` with the table that its AdaLN factors need on `transformer`, if they need one."""
    config, width = checkpoint.configs[transformer], lora.adapter.adaln_width
    if lora.adapter.replacements:
        if checkpoint.kind == "random":
            make_table = partial(torch.rand, _NUM_GRID_POINTS, PUBLISHED_TABLE_WIDTH)
            return replace(lora, adaln_table=_cache_table(settings, checkpoint.kind, make_table))
        return replace(lora, adaln_table=download_published_table(transformer, settings))
    if width is None or not lora.is_enabled:
        return lora
    if width == config["time_embed_dim"]:
        if not is_pruned(config):
            return lora
        return replace(lora, adaln_table=_get_embedding_table(transformer, checkpoint, settings))
    # The tables of the two transformers differ in the signs of their columns.
    trained_on = lora.adapter.base_transformer or transformer
    if width == get_adaln_width(config) and trained_on == transformer:
        return lora
    if width != PUBLISHED_TABLE_WIDTH:
        raise InputError(
            f"{lora.name} was trained on a pruned checkpoint with an AdaLN table of width {width}, and the published "
            f"tables have width {PUBLISHED_TABLE_WIDTH}; use it with the checkpoint that it was trained on."
        )
    return replace(lora, adaln_table=download_published_table(trained_on, settings))


def download_published_table(transformer: str, settings: Settings) -> Path:
    """Return the table of the published pruned `transformer`, which trainers and pruned adapters refer to."""

    def download_table() -> Tensor:
        file = TensorFile(pin_repo(COMFY_RELEASE), RELEASE_FILES[transformer])
        return _read_tensor(file, TABLE_NAME)

    return _cache_table(settings, [KNOWN_REVISIONS[COMFY_RELEASE], transformer], download_table)


def read_adaln_inputs(transformer: str, checkpoint: Checkpoint, settings: Settings) -> Tensor:
    """Return the table of the checkpoint's own AdaLN input, before it is converted."""
    config = checkpoint.configs[transformer]
    if (file := checkpoint.files.get(transformer)) is None:
        return load_table(_get_embedding_table(transformer, checkpoint, settings))
    if is_pruned(config):
        return file.read_weight(TABLE_NAME).dequantize().float()
    return _tabulate_embedding(config, [file.read_weight(key).dequantize() for key in TIME_EMBEDDER_KEYS])


def _get_embedding_table(transformer: str, checkpoint: Checkpoint, settings: Settings) -> Path:
    """Return the table of `silu(temb)` of H3_MODEL_REPO, or of the released checkpoint if that lacks the tensors."""
    config = checkpoint.configs[transformer]
    base = replace(checkpoint, files={})
    if (files := _find_time_embedder(base, transformer)) is None:
        base = open_hub_checkpoint(RELEASED, settings)
        files = _find_time_embedder(base, transformer)
    if files is None or base.configs[transformer]["time_embed_dim"] != config["time_embed_dim"]:
        raise CheckpointError(
            f"A full-width AdaLN LoRA needs the time embedder that {transformer} of {checkpoint.name} was pruned "
            "from; set H3_MODEL_REPO to the unpruned checkpoint."
        )

    def compute_table() -> Tensor:
        return _tabulate_embedding(config, [_read_tensor(file, key) for key, file in files.items()])

    return _cache_table(settings, compute_component_fingerprint(base, transformer, Precision.FP32), compute_table)


def _find_time_embedder(checkpoint: Checkpoint, transformer: str) -> dict[str, TensorFile] | None:
    """Return the shard of each of TIME_EMBEDDER_KEYS, or None if `checkpoint` is a store or lacks a shard."""
    shard_map = read_shard_map(checkpoint, transformer, TIME_EMBEDDER_KEYS)
    pin = checkpoint.pin
    shards = {key: shard_map.get(key, "") for key in TIME_EMBEDDER_KEYS}
    if not all(shard in pin.files if pin else (checkpoint.directory / shard).is_file() for shard in shards.values()):
        return None
    return {key: TensorFile(pin or checkpoint.directory, shard) for key, shard in shards.items()}


def _read_tensor(file: TensorFile, key: str) -> Tensor:
    if (tensor_info := file.read_header().tensors.get(key)) is None:
        raise CheckpointError(f"{file.name} lacks the tensor {key}.")
    return file.read_tensor(tensor_info)


def _tabulate_embedding(config: Mapping[str, Any], embedder_tensors: list[Tensor]) -> Tensor:
    time_proj = Transformer({**config, "num_layers": 0}, Precision.FP32).time_proj
    return compute_time_embedding(time_proj, embedder_tensors, torch.linspace(0, 1, _NUM_GRID_POINTS))


def _cache_table(settings: Settings, key: object, compute_table: Callable[[], Tensor]) -> Path:
    path = settings.cache / "adaln-v1" / f"{compute_digest(key)}.safetensors"
    if not is_intact_entry(path, path.stem):
        table = compute_table().float()
        with translate_write_errors(path):
            write_store_file(path, {TABLE_NAME: table}, path.stem, 1)
    return path
