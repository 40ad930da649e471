"""Requests and loads the extra AdaLN fold of a LoRA that changes the time embedder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from h3_engine.errors import InputError
from h3_engine.lora.loader import read_matching_adapters
from h3_engine.lora.sources import resolve_lora
from h3_engine.lora.types import Adapter, LoraSet
from h3_engine.schema.request import Lora
from h3_engine.settings import Settings
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.conversion.converter import get_store_directory
from h3_engine.weights.conversion.rules import TIME_EMBEDDER_LINEARS
from h3_engine.weights.folds import ExtraFold, FoldRequest, build_extra_fold
from h3_engine.weights.manifest import MANIFEST_FILE, read_manifest
from h3_engine.weights.store import list_complete_folds, map_tensors


def read_fold_requests(source: Lora | Path | str, checkpoint: Checkpoint, settings: Settings) -> list[FoldRequest]:
    """Return a request for each transformer that the LoRA can apply to, for `h3 convert --fold-for`."""
    name, path = resolve_lora(source if isinstance(source, Lora) else Lora(source), settings)
    adapters = read_matching_adapters(path, checkpoint.configs)
    requests = [make_fold_request(adapter, transformer) for transformer, adapter in adapters.items()]
    if not any(requests):
        raise InputError(f"{name} changes no time embedder of this checkpoint, so it needs no fold; use it as it is.")
    return [request for request in requests if request]


def make_fold_request(adapter: Adapter, transformer: str) -> FoldRequest | None:
    """Return None if `adapter` leaves the time embedder unchanged."""
    targets = [target for target in adapter.targets if target.name in TIME_EMBEDDER_LINEARS]
    if not targets:
        return None
    file_bytes = adapter.map_file()
    return FoldRequest(transformer, {target.name: target.get_factors(file_bytes) for target in targets})


def get_preset_fold_requests(lora_set: LoraSet | None) -> list[FoldRequest]:
    """Return the fold that a preset's LoRA in `lora_set` needs, if any."""
    if lora_set is None or lora_set.fold_digest is None:
        return []
    requests = (make_fold_request(lora.adapter, lora_set.transformer) for lora in lora_set.loras if lora.preset)
    return [request for request in requests if request]


def find_store(checkpoint: Checkpoint, settings: Settings) -> Path:
    """Return the checkpoint's directory if it is a store, or else the directory that conversion writes to."""
    if (checkpoint.directory / MANIFEST_FILE).exists():
        return checkpoint.directory
    return get_store_directory(checkpoint, settings)


def load_stored_fold(store: Path, transformer: str, digest: str, config: Mapping[str, Any]) -> ExtraFold | None:
    """Memory-map the fold with `digest`, or return None if `store` does not have it."""
    if (manifest := read_manifest(store, store.name)) is None:
        return None
    paths = list_complete_folds(store, transformer, manifest).get(digest)
    return build_extra_fold(config, map_tensors(paths)) if paths else None
