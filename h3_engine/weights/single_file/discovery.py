"""Resolves H3_COMFYUI_DIR and the H3_*_FILE settings to single files. Reads only headers and a few small tensors."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from h3_engine.errors import CheckpointError
from h3_engine.lora.header import Header
from h3_engine.lora.sources import is_hub_id
from h3_engine.settings import COMFY_RELEASE, Settings
from h3_engine.utils.atomic_files import create_directory_once, read_json, write_json
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.utils.hub import HUB_FILE_ID, Pin, pin_repo
from h3_engine.weights.configs import Configs
from h3_engine.weights.single_file.file import RELEASE_FILES, SingleFile, strip_wrapper_prefix
from h3_engine.weights.single_file.layout import has_fused_qkv
from h3_engine.weights.single_file.quantization import FORMAT_SUFFIX, FORMATS_METADATA_KEY
from h3_engine.weights.single_file.search_paths import check_download_finished, find_search_paths, iter_model_files
from h3_engine.weights.tensor_file import TensorFile

_PARTITIONS = {"transformer": "fl2va", "transformer_ref": "ref2va"}
_TRANSFORMER_VARIANTS = ("bf16", "pruned_bf16", "int8_convrot", "pruned_int8_convrot", "pruned_fp8_scaled")
# Comfy-Org's names, the most accurate file first.
_PUBLISHED_STEMS = {
    **{
        component: tuple(f"minimax_h3_{partition}_{variant}" for variant in _TRANSFORMER_VARIANTS)
        for component, partition in _PARTITIONS.items()
    },
    "text_encoder": tuple(f"qwen3vl_32b_minimax_h3_{variant}" for variant in ("bf16", "int8_convrot", "nvfp4_awq")),
    "vae": ("minimax_h3_video_vae_fp16", "minimax_h3_video_vae_int8_convrot"),
    "audio_vae": ("minimax_h3_audio_vae_fp32",),
}
# A file whose header is unreadable or unknown is taken for the component if its name matches.
_NAME_PATTERNS = {
    **_PARTITIONS,
    "text_encoder": r"qwen3.?vl.*h3",
    "vae": r"h3.video.vae",
    "audio_vae": r"h3.audio.vae",
}
_PIN_FILE, _HEADER_FILE = "pin.json", "header.json"

logger = logging.getLogger(__name__)


class SearchResult(NamedTuple):
    files: dict[str, SingleFile]  # by component
    unusable_transformers: list[str]  # their files are unusable or ambiguous, and no download replaces them


def get_variable_name(component: str) -> str:
    return f"H3_{component.upper()}_FILE"


def has_published_name(file: SingleFile) -> bool:
    return _get_stem(file.name) in _PUBLISHED_STEMS[file.component]


def _get_stem(file_name: str) -> str:
    return Path(file_name).stem.lower()


def find_single_files(settings: Settings, configs: Configs) -> SearchResult:
    """Find each component's file. A named file comes first, then H3_COMFYUI_DIR, then the pruned int8 release."""
    search_paths = find_search_paths(settings.comfyui_dir) if settings.comfyui_dir else {}
    files = {}
    unusable_transformers: list[str] = []
    for component, source in settings.component_files.items():
        if component not in configs:
            raise CheckpointError(f"{get_variable_name(component)} needs {component}/config.json in H3_MODEL_REPO.")
        directories = search_paths.get(component, ())
        files[component] = _open_named_file(component, source, configs, settings, directories)
    if search_paths:
        files, unusable_transformers = _search_components(search_paths, configs, files)
    if settings.uses_comfy_release:
        for component in configs.keys() - {*files, *unusable_transformers}:
            source = f"{COMFY_RELEASE}/{RELEASE_FILES[component]}"
            files[component] = _open_named_file(component, source, configs, settings)
    return SearchResult({name: files[name] for name in RELEASE_FILES if name in files}, unusable_transformers)


def _open_named_file(
    component: str, source: str, configs: Configs, settings: Settings, directories: Sequence[Path] = ()
) -> SingleFile:
    """`directories` are those in which ComfyUI looks for the component."""
    variable = get_variable_name(component)
    path = Path(source).expanduser().absolute()
    is_in_comfyui = False
    if path.is_file():
        check_download_finished(path)
        file = TensorFile(path.parent, path.name)
        header = file.read_header()
        is_in_comfyui = settings.comfyui_dir is not None and (
            path.is_relative_to(settings.comfyui_dir.absolute())
            or path.resolve() in (other.resolve() for other in iter_model_files(directories))
        )
    elif is_hub_id(source) and (match := HUB_FILE_ID.fullmatch(source)) and match["file"]:
        try:
            file, header = _open_hub_file(match["repo"], match["file"], settings)
        except CheckpointError as error:
            if component not in settings.component_files:
                raise
            message = f"{variable} is {source!r}, which is no local file and was read as OWNER/REPO/FILE. {error}"
            raise CheckpointError(message, code=error.code) from error
    else:
        raise CheckpointError(f"{variable} is {source!r}, which is neither a file nor OWNER/REPO/FILE on the Hub.")
    held_components = [name for name, config in configs.items() if _holds_component(header, name, config)]
    if held_components and component not in held_components:
        raise CheckpointError(
            f"{variable} names {file.name}, which is H3's {held_components[0]}; set "
            f"{' or '.join(map(get_variable_name, held_components))} to it."
        )
    named_transformers = _list_named_transformers(file.name)
    if component in _PARTITIONS and named_transformers and component not in named_transformers:
        raise CheckpointError(
            f"{variable} names {file.name}, which is the other transformer; set "
            f"{get_variable_name(named_transformers[0])} to it."
        )
    return _make_single_file(component, file, header, configs[component], is_in_comfyui)


def _open_hub_file(repo: str, path: str, settings: Settings) -> tuple[TensorFile, Header]:
    """The first call pins the commit and stores the header, and later calls need no network."""

    def download_header(temp_directory: Path) -> None:
        pin = pin_repo(repo, settings.comfy_release_revision if repo == COMFY_RELEASE else None)
        file = TensorFile(pin, path)
        file.parse_header(header_json := file.read_header_json())  # raises before an invalid commit is pinned
        (temp_directory / _HEADER_FILE).write_bytes(header_json)
        write_json(temp_directory / _PIN_FILE, asdict(pin))

    key = [repo, path, settings.comfy_release_revision]
    directory = create_directory_once(settings.cache / "hub-files-v1" / compute_digest(key), download_header)
    file = TensorFile(Pin(**read_json(directory / _PIN_FILE)), path)
    return file, file.parse_header((directory / _HEADER_FILE).read_bytes())


def _make_single_file(
    component: str, file: TensorFile, header: Header, config: Mapping[str, Any], is_in_comfyui: bool
) -> SingleFile:
    is_interleaved = component in _PARTITIONS and _is_interleaved(component, file, header, is_in_comfyui)
    single_file = SingleFile(component, file, header, config, is_interleaved)
    if not isinstance(file.location, Pin):
        single_file.check_contents()
    return single_file


def _is_interleaved(component: str, file: TensorFile, header: Header, is_in_comfyui: bool) -> bool:
    """MiniMax's native shards interleave Q, K and V by head. ComfyUI stacks them, with the same names and shapes."""
    declared = header.metadata.get("qkv_layout")
    if declared in ("grouped", "contiguous") or not has_fused_qkv(header.tensors):
        return declared == "grouped"
    is_for_comfyui = (
        is_in_comfyui
        or _get_stem(file.name) in _PUBLISHED_STEMS[component]
        or FORMATS_METADATA_KEY in header.metadata
        or '"image_model"' in str(header.metadata.get("config"))
        or any(
            key.endswith((FORMAT_SUFFIX, "scaled_fp8")) or key != strip_wrapper_prefix(key) for key in header.tensors
        )
    )
    if declared is None and is_for_comfyui:
        return False
    raise CheckpointError(
        f"{file.name} does not show whether its fused QKV is interleaved by head. If it runs in ComfyUI, put it under "
        'H3_COMFYUI_DIR; otherwise set "qkv_layout" in its header to "grouped" if it is, or else to "contiguous".'
    )


def _list_named_transformers(file_name: str) -> list[str]:
    """The two transformers have the same tensors, so only a file's name tells them apart."""
    return [component for component, partition in _PARTITIONS.items() if partition in file_name.lower()]


def _search_components(
    search_paths: Mapping[str, Sequence[Path]], configs: Configs, named_files: Mapping[str, SingleFile]
) -> SearchResult:
    """Add the other components to `named_files`. An unusable file is an error, not a reason to download 66 GB."""
    files = dict(named_files)
    named_file_names = {file.name for file in named_files.values()}
    messages = {}
    for component, release_path in RELEASE_FILES.items():
        if component in configs and component not in named_files:
            try:
                if file := _search_component(search_paths[component], component, configs[component], named_file_names):
                    files[component] = file
            except CheckpointError as error:
                setting = f"{get_variable_name(component)}={COMFY_RELEASE}/{release_path}"
                messages[component] = f"{error} To download the published file instead, set {setting}."
    has_transformer = bool(_PARTITIONS.keys() & files.keys())
    for component, message in messages.items():
        if component not in _PARTITIONS or not has_transformer:
            raise CheckpointError(message)
        logger.warning("H3_COMFYUI_DIR has no usable %s, so requests that need it are refused: %s", component, message)
    if not files:
        raise CheckpointError(
            "H3_COMFYUI_DIR holds no MiniMax-H3 file; unset it, or name one with H3_TRANSFORMER_FILE."
        )
    return SearchResult(files, list(messages))


def _search_component(
    directories: Sequence[Path], component: str, config: Mapping[str, Any], named_file_names: Collection[str]
) -> SingleFile | None:
    candidates = dict[Path, SingleFile]()
    errors = []
    for path in iter_model_files(directories):
        file = TensorFile(path.parent, path.name)
        try:
            check_download_finished(path)
            if not _holds_component(header := file.read_header(), component, config):
                raise CheckpointError(
                    f"{file.name} does not have the tensors of H3's {component} in ComfyUI's layout; move it, or set "
                    f"{get_variable_name(component)} to another file."
                )
        except (CheckpointError, OSError) as error:
            if re.search(_NAME_PATTERNS[component], file.name, re.IGNORECASE):
                reason = f"{file.name} cannot be read: {error.strerror}." if isinstance(error, OSError) else str(error)
                errors.append(CheckpointError(reason))
            continue
        named_transformers = _list_named_transformers(file.name)
        if component in _PARTITIONS and component not in named_transformers:
            if not named_transformers and component == "transformer" and file.name not in named_file_names:
                hint = "set H3_TRANSFORMER_FILE or H3_TRANSFORMER_REF_FILE to it"
                errors.append(CheckpointError(f"The name of {file.name} says neither fl2va nor ref2va; {hint}."))
            continue
        try:
            candidates[path] = _make_single_file(component, file, header, config, is_in_comfyui=True)
        except CheckpointError as error:
            errors.append(error)
    if not candidates and errors:
        raise errors[0]
    if published := [candidate for candidate in candidates.values() if has_published_name(candidate)]:
        return min(published, key=lambda file: _PUBLISHED_STEMS[component].index(_get_stem(file.name)))
    first_path = next(iter(candidates), None)
    if first_path is None:
        return None
    if other_path := next((path for path in candidates if not path.samefile(first_path)), None):
        raise CheckpointError(
            f"H3_COMFYUI_DIR has both {first_path} and {other_path}; set {get_variable_name(component)} to the one "
            "to use."
        )
    return candidates[first_path]


def _holds_component(header: Header, component: str, config: Mapping[str, Any]) -> bool:
    """Tell H3's files from those of other models, and from the lighter decoders, by a few tensors."""
    shapes = {strip_wrapper_prefix(key): tensor_info.shape for key, tensor_info in header.tensors.items()}
    if component == "text_encoder":
        expected_shape = (config["text_config"]["hidden_size"],)
        has_vision_tower = "visual.deepstack_merger_list.0.norm.weight" in shapes
        return has_vision_tower and shapes.get("model.layers.49.input_layernorm.weight") == expected_shape
    if component == "vae":
        last_block = f"decoder.transformer_blocks.{config['decoder_num_layers'] - 1}"
        return shapes.keys() >= {"encoder.conv_in.weight", "decoder.x_embedder.weight", f"{last_block}.scale1"}
    if component == "audio_vae":
        return shapes.keys() >= {"dec_in_proj.weight", "pre_block.attn.zero_k_bias"}
    return shapes.keys() >= {"audio_patch_proj.weight", "token_refiner.final_norm.weight"}
