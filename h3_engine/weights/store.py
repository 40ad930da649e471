"""The store's weight files. A component or an extra fold is a directory with one safetensors file per block.

Each file's header holds the fingerprint of its source and the number of files in the complete directory. Progress is
therefore read from the files themselves, and there is no journal that could disagree with them. A checksum of
the tensor data is optional, since the first files of this format had none.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from h3_engine.errors import CheckpointError
from h3_engine.model.registry import COMPONENT_NAMES
from h3_engine.offload.host_memory import request_huge_pages
from h3_engine.utils.atomic_files import write_atomically
from h3_engine.utils.checksums import CHECKSUM_METADATA, is_damaged, write_checksum
from h3_engine.weights.manifest import Manifest

_STORE_FILE = re.compile(rf"({'|'.join(COMPONENT_NAMES)})/(folds/\w+/)?(outer|basis|block-\d+)\.safetensors")
_FINGERPRINT_KEY, _FILE_COUNT_KEY = "stamp", "pieces"  # header keys of store format 1


def filter_store_files(names: Iterable[str]) -> list[str]:
    """Return the paths in `names`, relative to a store, that are weight files."""
    return sorted(filter(_STORE_FILE.fullmatch, names))


def write_store_file(path: Path, tensors: dict[str, Tensor], fingerprint: str, file_count: int) -> None:
    with write_atomically(path) as temp_path:
        save_file(
            tensors, temp_path, {_FINGERPRINT_KEY: fingerprint, _FILE_COUNT_KEY: str(file_count)} | CHECKSUM_METADATA
        )
        write_checksum(temp_path)


def _read_metadata(path: Path) -> dict[str, str]:
    """Return the header's metadata, or nothing if the file is missing, corrupt or has the wrong length."""
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (SafetensorError, FileNotFoundError):
        return {}


def is_valid_store_file(path: Path) -> bool:
    return _FINGERPRINT_KEY in _read_metadata(path)


def has_fingerprint(path: Path, fingerprint: str) -> bool:
    return _read_metadata(path).get(_FINGERPRINT_KEY) == fingerprint


def is_intact_entry(path: Path, fingerprint: str) -> bool:
    """Return whether a cache file can be used. This reads all of it; `verification` is for large files."""
    return has_fingerprint(path, fingerprint) and not is_damaged(path)


def list_complete_files(directory: Path, fingerprint: str) -> list[Path]:
    """Return all weight files of `directory`, or none if one is missing, corrupt or has another fingerprint."""
    metadata = {path: _read_metadata(path) for path in sorted(directory.glob("*.safetensors"))}
    paths = [path for path in metadata if metadata[path].get(_FINGERPRINT_KEY) == fingerprint]
    return paths if paths and metadata[paths[0]].get(_FILE_COUNT_KEY) == str(len(paths)) else []


def get_fold_directory(store: Path, component: str, digest: str) -> Path:
    return store / component / "folds" / digest


def get_fold_fingerprint(component_fingerprint: str, digest: str) -> str:
    return f"{component_fingerprint}-{digest}"


def list_complete_folds(store: Path, component: str, manifest: Manifest) -> dict[str, list[Path]]:
    """Return the files of each complete extra fold, by digest."""
    fingerprint = manifest.fingerprints.get(component, "absent")
    folds = {
        directory.name: list_complete_files(directory, get_fold_fingerprint(fingerprint, directory.name))
        for directory in sorted(store.glob(f"{component}/folds/*"))
    }
    return {digest: paths for digest, paths in folds.items() if paths}


def list_component_files(store: Path, component: str, manifest: Manifest) -> list[Path]:
    """Return the component's weight files. Raise `CheckpointError` if they are incomplete."""
    if not (paths := list_complete_files(store / component, manifest.fingerprints.get(component, "absent"))):
        raise CheckpointError(
            f"A file in {component}/ of the store {store.name} is missing, truncated or from another store; "
            "convert or copy the store again."
        )
    return paths


def map_tensors(paths: list[Path]) -> dict[str, Tensor]:
    """Memory-map the files' tensors. Pages are read on first use, and a forked worker shares them."""
    tensors = {name: tensor for path in paths for name, tensor in load_file(path).items()}
    for tensor in tensors.values():
        request_huge_pages(tensor)
    return tensors


def assign_tensors(module: nn.Module, tensors: Mapping[str, Tensor], description: str) -> None:
    """Make `tensors` the module's state. Check names, shapes and also dtypes, which `load_state_dict` ignores."""
    expected, actual = (
        {(name, x.shape, x.dtype) for name, x in state.items()} for state in (module.state_dict(), tensors)
    )
    if mismatches := expected ^ actual:
        name = min(name for name, *_ in mismatches)
        raise CheckpointError(
            f"The stored {description} does not match its config at {name}; delete it and convert again."
        )
    module.load_state_dict(tensors, assign=True)
