"""store.json, which records what a store was converted from. It is written last, so it marks a complete store."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from h3_engine.errors import CheckpointError
from h3_engine.schema.stream_config import StreamConfig, read_stream_config
from h3_engine.settings import Precision
from h3_engine.utils.atomic_files import read_json, write_json

STORE_FORMAT = 1  # increment when a stored tensor's name, layout or meaning changes
MANIFEST_FILE = "store.json"

CheckpointKind = Literal["released", "miniature", "random", "custom"]


@dataclass(frozen=True)
class MergedLora:
    """A LoRA that is merged into a store's weights. The field names are keys of store.json."""

    name: str  # never a local path
    sha256: str
    strength: float
    transformers: tuple[str, ...]  # the components that it was merged into
    causal: bool  # whether it was trained for streaming
    header: dict[str, str]  # if `causal`, the safetensors metadata that holds its stream config

    @property
    def stream_config(self) -> StreamConfig | None:
        return read_stream_config(self.header, self.name)


@dataclass(frozen=True)
class Manifest:
    precision: Precision
    kind: CheckpointKind  # of the source checkpoint
    origin: str | None  # the source checkpoint as REPO@COMMIT, if it came from the Hub
    fingerprints: dict[str, str]  # by component: a digest of format, precision and source, repeated in each file
    merged_loras: tuple[MergedLora, ...] = ()
    table_shapes: dict[str, list[int]] = field(default_factory=dict)  # of each pruned transformer's AdaLN table


def write_manifest(directory: Path, manifest: Manifest) -> None:
    content = {
        "format": STORE_FORMAT,
        "width": manifest.precision,
        "kind": manifest.kind,
        "origin": manifest.origin,
        "stamps": manifest.fingerprints,
    }
    if manifest.merged_loras:  # a version without merge support rejects this key, and so only the merged stores
        content["merged"] = [asdict(lora) for lora in manifest.merged_loras]
    if manifest.table_shapes:
        content["pruned"] = manifest.table_shapes
    write_json(directory / MANIFEST_FILE, content)


def read_manifest(directory: Path, name: str) -> Manifest | None:
    """Return the manifest, or None if `directory` is not a store. `name` is used in error messages."""
    if not (directory / MANIFEST_FILE).exists():
        return None
    try:
        content = dict(read_json(directory / MANIFEST_FILE))
        if (version := content.pop("format")) != STORE_FORMAT:
            raise CheckpointError(
                f"{name} is a store of format {version} and this version reads format {STORE_FORMAT}; convert it again."
            )
        return _parse_manifest(**content)  # TypeError for a missing or unknown key
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{MANIFEST_FILE} of {name} is corrupt; convert or fetch the store again.") from error


def _parse_manifest(width: Any, kind: Any, origin: Any, stamps: Any, merged: Any = (), pruned: Any = ()) -> Manifest:
    table_shapes = {name: [int(row_count), int(width)] for name, (row_count, width) in dict(pruned).items()}
    return Manifest(
        Precision(width), kind, origin, stamps, tuple(_parse_merged_lora(**entry) for entry in merged), table_shapes
    )


def _parse_merged_lora(
    name: Any, sha256: Any, strength: Any, transformers: Any, causal: Any, header: Any
) -> MergedLora:
    return MergedLora(str(name), str(sha256), float(strength), tuple(transformers), bool(causal), dict(header))
