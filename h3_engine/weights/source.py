"""Resolves H3_MODEL_REPO to a `Checkpoint`. Reads only metadata files, never weights."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from h3_engine.errors import CheckpointError
from h3_engine.model.adaln_table import TABLE_SHAPE_KEY
from h3_engine.model.registry import TRANSFORMER_NAMES
from h3_engine.settings import MINIATURE, RANDOM, RELEASED, Precision, Settings
from h3_engine.utils.atomic_files import create_directory_once, read_json, write_json
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.utils.hub import PINNED_REPO_ID, Pin, download_file, pin_repo
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.configs import (
    SCHEDULER_SHIFTS,
    Configs,
    apply_defaults,
    get_released_configs,
    read_processor,
    write_metadata_files,
)
from h3_engine.weights.manifest import MANIFEST_FILE, CheckpointKind, read_manifest
from h3_engine.weights.miniature import MARKER_FILE, install_miniature
from h3_engine.weights.single_file.discovery import find_single_files, has_published_name

_METADATA_FILE = re.compile(
    r"store\.json|(LICENSE|NOTICE)(\.md|\.txt)?"
    r"|(text_encoder|vae|audio_vae|transformer(_ref)?)/(config|\w+\.safetensors\.index)\.json"
    r"|(tokenizer|processor|(audio_)?scheduler)/[\w.-]+\.(json|txt|jinja)"
)
_PIN_FILE = "pin-v1.json"
_GEOMETRY_KEYS = (
    *("_class_name", "in_channels", "audio_in_channels", "latent_channels", "patch_size", "text_dim"),
    *("spatial_downsample_factors", "temporal_downsample_factors", "clip_length", "token_drop"),
    *("encoder_rates", "sampling_rate"),
)


def open_checkpoint(settings: Settings) -> Checkpoint:
    """Open `settings.model_repo`, with the components that single files replace."""
    try:
        checkpoint = _open_model_repo(RELEASED if settings.uses_comfy_release else settings.model_repo, settings)
        return _add_single_files(checkpoint, settings) if settings.uses_single_files else checkpoint
    except OSError as error:
        raise CheckpointError(f"{error.filename or settings.cache} cannot be used: {error.strerror}.") from error


def _open_model_repo(source: str, settings: Settings) -> Checkpoint:
    """Open "miniature", "random", a local directory or a Hub id."""
    precision = settings.quant
    if source == MINIATURE:
        return _read_checkpoint(install_miniature(settings.cache), MINIATURE, "miniature", precision)
    if source == RANDOM:
        directory = settings.cache / "random-v1"
        create_directory_once(directory, lambda path: write_metadata_files(path, get_released_configs()))
        return _read_checkpoint(directory, RANDOM, "random", precision)
    directory = Path(source).expanduser().resolve()
    has_comfyui_layout = any((directory / name / "diffusion_models").is_dir() for name in ("", "models"))
    if has_comfyui_layout and not (directory / "text_encoder").is_dir():
        raise CheckpointError(f"{directory.name} has ComfyUI's layout; unset H3_MODEL_REPO, and set H3_COMFYUI_DIR.")
    if directory.is_dir():
        kind: CheckpointKind = "miniature" if (directory / MARKER_FILE).exists() else "custom"
        return _read_checkpoint(directory, directory.name, kind, precision)
    if directory.is_file():
        raise CheckpointError(
            f"H3_MODEL_REPO is the file {directory.name}; unset it, and name the file with H3_TRANSFORMER_FILE or "
            "ComfyUI's directory with H3_COMFYUI_DIR."
        )
    return open_hub_checkpoint(source, settings)


def _add_single_files(base: Checkpoint, settings: Settings) -> Checkpoint:
    if base.kind == "random" or (base.directory / MANIFEST_FILE).exists():
        raise CheckpointError(
            f"{base.name} is {'random weights' if base.kind == 'random' else 'a store'}, and single files replace "
            "components of an unconverted checkpoint; unset H3_COMFYUI_DIR and H3_*_FILE, or H3_MODEL_REPO."
        )
    files, unusable_transformers = find_single_files(settings, dict(base.configs))
    configs = {
        component: config for component, config in base.configs.items() if component not in unusable_transformers
    }
    transformer_files = [files[component] for component in TRANSFORMER_NAMES if component in files]
    table_shapes = {file.component: shape for file in transformer_files if (shape := file.table_shape)}
    # As with a directory, a transformer's file may be a fine-tune unless it has the published name.
    is_custom = not all(map(has_published_name, transformer_files))
    first_file, *other_files = files.values()
    listed_files = [first_file, *(file for file in other_files if not has_published_name(file))]
    stems = dict.fromkeys(Path(file.name).stem for file in listed_files)
    return replace(
        base,
        name=f"{base.name} with {' and '.join(stems)}",
        kind="custom" if is_custom and base.kind == "released" else base.kind,
        configs=_add_table_shapes(configs, table_shapes),
        files=files,
    )


def _add_table_shapes(configs: Mapping[str, dict[str, Any]], table_shapes: Mapping[str, list[int]]) -> Configs:
    return {
        component: config | {TABLE_SHAPE_KEY: table_shapes[component]} if component in table_shapes else config
        for component, config in configs.items()
    }


def open_hub_checkpoint(hub_id: str, settings: Settings) -> Checkpoint:
    """Open OWNER/NAME[@REVISION]. The first call pins the commit, and later calls need no network."""
    if not (match := PINNED_REPO_ID.fullmatch(hub_id)):
        raise CheckpointError(
            f"H3_MODEL_REPO is {hub_id!r}, which is neither a directory nor a Hub id like {RELEASED}."
        )
    repo = match["repo"]
    kind: CheckpointKind = "released" if repo.lower() == RELEASED.lower() else "custom"

    def download_metadata(temp_directory: Path) -> None:
        pin = pin_repo(repo, match["revision"])
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: download_file(pin, name, temp_directory), filter_metadata_files(pin.files)))
        write_json(temp_directory / _PIN_FILE, asdict(pin))
        _read_checkpoint(temp_directory, repo, kind, settings.quant, pin)  # raises before an invalid commit is pinned

    directory = settings.cache / "hub" / f"{repo.replace('/', '--')}-{compute_digest([hub_id, _PIN_FILE])}"
    create_directory_once(directory, download_metadata)
    return _read_checkpoint(directory, repo, kind, settings.quant, Pin(**read_json(directory / _PIN_FILE)))


def filter_metadata_files(names: Iterable[str]) -> list[str]:
    """Return the paths in `names` that are a manifest, config, shard index, tokenizer, processor or license file."""
    return sorted(filter(_METADATA_FILE.fullmatch, names))


def list_metadata_files(directory: Path) -> list[str]:
    paths = (*directory.glob("*"), *directory.glob("*/*"))
    return filter_metadata_files(path.relative_to(directory).as_posix() for path in paths if path.is_file())


def list_absent_transformers(store: Path) -> list[str]:
    """Return the transformer without weight files, if the other has some: it was deferred, and never needed."""
    absent = [name for name in TRANSFORMER_NAMES if not any(store.glob(f"{name}/*.safetensors"))]
    return absent if len(absent) == 1 else []


def _read_checkpoint(
    directory: Path, name: str, kind: CheckpointKind, precision: Precision, pin: Pin | None = None
) -> Checkpoint:
    if manifest := read_manifest(directory, name):
        if manifest.precision != precision:
            raise CheckpointError(
                f"{name} was converted to {manifest.precision}, not {precision}; point H3_MODEL_REPO at the checkpoint "
                f"it was converted from, or for generating set H3_QUANT={manifest.precision}."
            )
        kind = manifest.kind

    def read_config(path: str, *required_keys: str) -> dict[str, Any]:
        try:
            config = dict(read_json(directory / path))
        except FileNotFoundError:
            raise CheckpointError(f"{name} has no {path}, so it is not MiniMax-H3 in diffusers' layout.") from None
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"{path} of {name} is corrupt; fetch it again.") from error
        if missing := [key for key in required_keys if key not in config]:
            raise CheckpointError(f"{path} of {name} has no {missing[0]}, so it is not MiniMax-H3's.")
        return config

    transformers = [component for component in TRANSFORMER_NAMES if (directory / component).is_dir()]
    if manifest and pin is None:
        transformers = [component for component in transformers if component not in list_absent_transformers(directory)]
    configs = {"text_encoder": read_config("text_encoder/config.json", "text_config", "vision_config")}
    for component in ("vae", "audio_vae", *(transformers or ["transformer"])):
        configs[component] = apply_defaults(component, read_config(f"{component}/config.json"))
    _check_geometry(name, configs)
    configs = _add_table_shapes(configs, manifest.table_shapes if manifest else {})
    video_shift, audio_shift = (
        float(read_config(f"{scheduler}/scheduler_config.json", "shift")["shift"]) for scheduler in SCHEDULER_SHIFTS
    )

    read_config("tokenizer/tokenizer_config.json")
    try:
        processor = read_processor(directory)
    except Exception as error:  # the tokenizers library raises plain `Exception`
        raise CheckpointError(f"tokenizer/ or processor/ of {name} is missing or corrupt; fetch it again.") from error
    tokenizer = processor.tokenizer
    if len(tokenizer.tokenize("<d>")) != 1 or processor.image_token_id != configs["text_encoder"].get("image_token_id"):
        raise CheckpointError(f"tokenizer/ of {name} lacks H3's special tokens; use the one released with H3.")
    if merged_loras := manifest.merged_loras if manifest else ():
        name += f" with {' and '.join(f'{lora.name}:{lora.strength:g}' for lora in merged_loras)} merged"
    return Checkpoint(name, kind, directory, configs, processor, video_shift, audio_shift, pin, merged_loras)


def _check_geometry(name: str, configs: Configs) -> None:
    """Require H3's mapping from pixels and samples to tokens. Hidden sizes and layer counts may differ."""
    for component, config in configs.items():
        if component == "text_encoder":
            continue
        expected = apply_defaults(component, {})
        if component.startswith("transformer"):
            expected["text_dim"] = configs["text_encoder"]["text_config"].get("hidden_size")
        for key in _GEOMETRY_KEYS:
            if config.get(key) != expected.get(key):
                raise CheckpointError(
                    f"{component}/config.json of {name} has {key} = {config[key]}, where H3 needs {expected.get(key)}."
                )
