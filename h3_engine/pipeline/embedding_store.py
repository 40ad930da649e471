"""The disk cache of prompt embeddings, with which a new process repeats a prompt without the text encoder."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from h3_engine.settings import Settings
from h3_engine.utils.disk_cache import evict_entries
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.manifest import read_manifest
from h3_engine.weights.store import is_intact_entry, write_store_file

_VERSION = 1  # increase it when the embedding of a given prompt changes
_MIN_EVICTION_AGE_SECONDS = 60  # a newer file may be another process's unfinished entry
_MAX_AGE_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class EmbeddingStore:
    """A damaged entry is a miss, and a failed write is ignored."""

    directory: Path
    encoder_fingerprint: str
    max_bytes: int = 2**30

    def read_embedding(self, prompt_digest: str) -> Tensor | None:
        path = self._get_path(prompt_digest)
        with suppress(OSError, SafetensorError, KeyError):
            if is_intact_entry(path, prompt_digest):
                with suppress(OSError):
                    os.utime(path)
                return load(path.read_bytes())["embedding"]
        return None

    def write_embedding(self, prompt_digest: str, embedding: Tensor) -> None:
        with suppress(OSError, SafetensorError):
            self.directory.mkdir(mode=0o700, exist_ok=True)  # a prompt can be recovered from its embedding
            write_store_file(self._get_path(prompt_digest), {"embedding": embedding.contiguous()}, prompt_digest, 1)
            evict_entries(
                self.directory,
                max_bytes=self.max_bytes,
                min_age_seconds=_MIN_EVICTION_AGE_SECONDS,
                max_age_seconds=_MAX_AGE_SECONDS,
            )

    def _get_path(self, prompt_digest: str) -> Path:
        return self.directory / f"{compute_digest([_VERSION, self.encoder_fingerprint, prompt_digest])}.safetensors"


def open_embedding_store(
    checkpoint: Checkpoint, settings: Settings, weight_store: Path | None
) -> EmbeddingStore | None:
    """Return None for random weights, for the miniature, whose text encoder is faster than a file, and on a Space."""
    if weight_store is None or checkpoint.kind == "miniature" or settings.is_space:
        return None
    if (manifest := read_manifest(weight_store, checkpoint.name)) is None:
        return None
    fingerprint = f"{manifest.fingerprints['text_encoder']}-{settings.quant}-{settings.device}"
    return EmbeddingStore(settings.cache / "prompts", fingerprint)
