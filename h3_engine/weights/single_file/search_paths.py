"""The directories in which ComfyUI looks for models: those under `models`, and those of `extra_model_paths.yaml`."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from h3_engine.errors import CheckpointError

# Each is a subdirectory of `models` and a key of the YAML file. `unet` and `clip` are older names.
_DIRECTORY_NAMES = {
    **dict.fromkeys(("transformer", "transformer_ref"), ("diffusion_models", "unet")),
    "text_encoder": ("text_encoders", "clip"),
    **dict.fromkeys(("vae", "audio_vae"), ("vae",)),
}
_ALL_DIRECTORY_NAMES = sorted({name for names in _DIRECTORY_NAMES.values() for name in names})
_CONFIG_FILE = "extra_model_paths.yaml"
_MODEL_SUFFIXES = (".safetensors", ".sft", ".gguf")
_ARIA2_SUFFIX = ".aria2"  # of aria2's control file; the download itself has its final name and size from the start
_UNFINISHED_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".tmp", ".!qb")
_WSL_MOUNT_ROOT = Path("/mnt")

_NamedDirectory = tuple[str, Path]  # one of _ALL_DIRECTORY_NAMES, and a directory of that kind

logger = logging.getLogger(__name__)


def find_search_paths(location: Path) -> dict[str, list[Path]]:
    """Return each component's directories in ComfyUI's order. `location` is the value of H3_COMFYUI_DIR."""
    location = location.absolute()
    root = location.parent if location.is_file() else location
    directories: list[_NamedDirectory] = []
    for models_directory in (root / "models", root / "ComfyUI" / "models", root):
        directories = [(name, models_directory / name) for name in _ALL_DIRECTORY_NAMES]
        if directories := [(name, path) for name, path in directories if os.path.lexists(path)]:
            break
    installations = [root, root / "ComfyUI", *([root.parent] if root.name == "models" else [])]
    for config_path in dict.fromkeys([location, *(installation / _CONFIG_FILE for installation in installations)]):
        if config_path.is_file():
            default_directories, other_directories = _read_config(config_path)
            directories = [*default_directories, *directories, *other_directories]
    if not directories:
        raise CheckpointError(
            f"H3_COMFYUI_DIR is {str(location)!r}, which has no diffusion_models, text_encoders or vae; set it to a "
            "ComfyUI installation, its models directory or a YAML file of model paths."
        )
    return {
        component: list(dict.fromkeys(path for name, path in directories if name in names))
        for component, names in _DIRECTORY_NAMES.items()
    }


def iter_model_files(directories: Iterable[Path]) -> Iterator[Path]:
    """Yield the model files under `directories`, unfinished downloads included. Symbolic links may form cycles."""
    seen_directories = set()

    def warn_unreadable(error: OSError) -> None:
        logger.warning("%s is not searched for models: %s.", error.filename, error.strerror)

    for directory in directories:
        for parent, children, names in os.walk(directory, onerror=warn_unreadable, followlinks=True):
            if (real_path := os.path.realpath(parent)) in seen_directories:
                children.clear()
                continue
            seen_directories.add(real_path)
            children.sort()
            for path in (Path(parent, name) for name in sorted(names)):
                final_path = path.with_suffix("") if path.suffix.lower() in _UNFINISHED_SUFFIXES else path
                if final_path.suffix.lower() in _MODEL_SUFFIXES:
                    yield path
                elif not path.exists():
                    logger.warning("%s is not searched for models: it is a broken link.", path)


def check_download_finished(path: Path) -> None:
    """Raise `CheckpointError` for a download in progress. A preallocated one has a valid header, and zero weights."""
    if path.suffix.lower() in _UNFINISHED_SUFFIXES:
        raise CheckpointError(f"{path.name} is an unfinished download; finish or delete it.")
    if os.path.lexists(f"{os.path.realpath(path)}{_ARIA2_SUFFIX}"):
        raise CheckpointError(
            f"{path.name} is an unfinished download, since it has an {_ARIA2_SUFFIX} file; finish it."
        )


def _read_config(path: Path) -> tuple[list[_NamedDirectory], list[_NamedDirectory]]:
    """Return the existing directories of the sections with `is_default`, which are searched first, and of the rest."""
    try:
        sections = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error.strerror}); check its permissions.") from None
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(f"{path} is not valid YAML ({reason}); correct it.") from None
    if not isinstance(sections, dict) or not all(isinstance(section, dict | None) for section in sections.values()):
        raise CheckpointError(f"{path} must hold only sections; indent base_path and the directories under a name.")
    default_directories, other_directories = list[_NamedDirectory](), list[_NamedDirectory]()
    for section_name, section in sections.items():
        listed = list(_iter_section_directories(path, section or {}))
        existing = [(name, directory) for name, directory in listed if os.path.isdir(directory)]  # noqa: PTH112
        if listed and not existing:  # its drive may not be mounted
            logger.warning("No directory of %r in %s was found, such as %s.", section_name, path, listed[0][1])
        if existing and section.get("is_default"):
            default_directories[:0] = reversed(existing)
        else:
            other_directories += existing
    return default_directories, other_directories


def _iter_section_directories(config_path: Path, section: dict[str, Any]) -> Iterator[_NamedDirectory]:
    def get_text(key: str) -> str:
        if not isinstance(value := section.get(key) or "", str):
            raise CheckpointError(f"{key} in {config_path} is {value!r}; give a path, or one path per line after |.")
        return value

    base_path = _parse_path(os.path.expandvars(get_text("base_path")))
    base_path = config_path.parent / os.path.expanduser(base_path)  # noqa: PTH111 (Path raises for an unknown user)
    for name in (key for key in section if key in _ALL_DIRECTORY_NAMES):
        for line in filter(str.strip, get_text(name).splitlines()):
            yield name, Path(os.path.normpath(base_path / _parse_path(line)))


def _parse_path(text: str) -> Path:
    """Accept the paths of a ComfyUI on Windows, whose drives WSL mounts under /mnt."""
    text = text.strip().replace("\\", "/")
    if os.name != "nt" and (match := re.fullmatch(r"([A-Za-z]):/*(.*)", text)):
        return _WSL_MOUNT_ROOT / match[1].lower() / match[2]
    return Path(text)
