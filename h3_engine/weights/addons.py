"""Finds an add-on's file, downloads it if necessary, and keeps a converted copy in the cache."""

import hashlib
import shutil
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor

from h3_engine.errors import CheckpointError
from h3_engine.model.addons import AddonName, create_empty_addon, has_released_vae
from h3_engine.settings import Settings
from h3_engine.utils.atomic_files import make_write_error
from h3_engine.utils.fingerprints import FileFingerprint, compute_digest
from h3_engine.utils.hub import download_file, pin_repo
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.conversion.addon_tensors import convert_addon
from h3_engine.weights.store import has_fingerprint, write_store_file
from h3_engine.weights.tensor_file import TensorFile
from h3_engine.weights.verification import find_damaged_files

_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Addon:
    """An add-on that is ready to load. It is pickled with a task."""

    name: AddonName
    path: Path | None = None  # the converted file; None for random weights


class HubSource(NamedTuple):
    repo: str
    revision: str
    path: str

    def download_weights(self, directory: Path) -> Path:
        pin = pin_repo(self.repo, self.revision, f"download {PurePosixPath(self.path).name} from its latest one")
        return download_file(pin, self.path, directory, show_progress=True)


class UrlSource(NamedTuple):
    url: str
    size: int
    sha256: str

    def download_weights(self, directory: Path) -> Path:
        path = directory / PurePosixPath(self.url).name
        try:
            with urllib.request.urlopen(self.url, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read(self.size + 1)
        except (OSError, HTTPException) as error:
            raise CheckpointError(f"{self.url} could not be downloaded ({type(error).__name__}).") from error
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise CheckpointError(f"The download of {self.url} does not match its SHA-256; try again.")
        directory.mkdir(exist_ok=True)
        path.write_bytes(content)
        return path


Source = Path | HubSource | UrlSource

# The pixel head has no entry, since it is part of its preset's adapter.
PUBLISHED_SOURCES: dict[AddonName, Source] = {
    "light_decoder": HubSource(
        "Efficient-Large-Model/Sol-H3-VAE", "6a8a33fc61e092281f32bf28cde236760e2caaa4", "sol_h3_vae.safetensors"
    ),
    "tiny_decoder": UrlSource(
        "https://raw.githubusercontent.com/madebyollin/taehv/62f7591f59dfbb4c3c02b7a621d180a9eeaba26c/"
        "safetensors/taeh3.safetensors",
        22_709_752,
        "4fd022bfcab08772fe0536b17ea1a3bbb5625be11e397868d1c5d891863d4c13",
    ),
    "upscaler": HubSource(
        "LBH-123-AI/Minimax_h3_latent_Upscaler",
        "3f941d5d182014dd5c0a5e16330420ee2d4aa0c6",
        "minimax_h3_latent_upscaler_3d_conv_v1/minimax_h3_latent_upscaler_3d_conv_v1_bf16.safetensors",
    ),
}


def get_addon_file_name(name: AddonName) -> str:
    """Return the name under which a checkpoint's directory may hold its own add-on, as the miniature's does."""
    return f"{name}.safetensors"


def find_addon_source(name: AddonName, checkpoint: Checkpoint, settings: Settings) -> Source | None:
    """Return the file that the settings name, else the checkpoint's own, else the published one if that fits."""
    if path := getattr(settings, f"{name}_file"):
        return path
    if (path := checkpoint.directory / get_addon_file_name(name)).is_file():
        return path
    return PUBLISHED_SOURCES[name] if has_released_vae(checkpoint.configs) else None


def cache_addon(
    name: AddonName,
    source: Source,
    checkpoint: Checkpoint,
    settings: Settings,
    extra_tensors: Mapping[str, Tensor] | None = None,
) -> Addon:
    """Convert `source` once. A download is deleted afterwards, and later calls need no network."""
    module = create_empty_addon(name, checkpoint.configs, settings.quant)
    layout = [(key, tensor.shape, str(tensor.dtype)) for key, tensor in module.state_dict().items()]

    def is_converted(path: Path) -> bool:
        return has_fingerprint(path, path.stem) and not find_damaged_files(path.parent, [path.name], settings.cache)

    try:
        identity = [str(source), FileFingerprint.from_path(source)] if isinstance(source, Path) else source
        path = settings.cache / "addons-v1" / f"{name}-{compute_digest([identity, layout])}.safetensors"
        if not is_converted(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not is_converted(path):
                    download_directory = path.with_suffix(".download")
                    local_path = source if isinstance(source, Path) else _download(name, source, download_directory)
                    file = TensorFile(local_path.parent, local_path.name)
                    write_store_file(path, convert_addon(name, module, file, extra_tensors or {}), path.stem, 1)
                    shutil.rmtree(download_directory, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(f"The {name.replace('_', ' ')} cannot be converted: {error.strerror}.") from error
    except SafetensorError as error:
        raise make_write_error(path, error) from error
    return Addon(name, path)


def _download(name: AddonName, source: HubSource | UrlSource, directory: Path) -> Path:
    try:
        return source.download_weights(directory)
    except CheckpointError as error:
        raise CheckpointError(f"{error} H3_{name.upper()}_FILE can name a local copy.", code=error.code) from error
