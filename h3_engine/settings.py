"""Settings from environment variables. `h3_aoti` is standalone and reads the H3_AOTI_* variables itself."""

# ruff: noqa: RUF009 (_bind_variable returns a dataclasses.field)

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from h3_engine.errors import InputError

RELEASED = "MiniMaxAI/MiniMax-H3"
COMFY_RELEASE = "Comfy-Org/MiniMax-H3"  # single files; as H3_MODEL_REPO it selects the pruned int8 ones
MINIATURE = "miniature"  # H3's classes and geometry with small hidden sizes
RANDOM = "random"  # the released sizes with random weights, for benchmarks
LICENSE_URL = f"https://huggingface.co/{RELEASED}/blob/main/LICENSE"
TEXT_CLASSIFIER = "Qwen/Qwen3Guard-Gen-0.6B"
IMAGE_CLASSIFIER = "Falconsai/nsfw_image_detection"


class Precision(StrEnum):
    """The numeric format of the weights. The values are stored in manifests and hashed into fingerprints."""

    INT8 = "int8"
    BF16 = "bf16"
    FP8 = "fp8"
    NVFP4 = "nvfp4"
    FP32 = "fp32"

    @property
    def is_quantized(self) -> bool:
        return self not in (Precision.BF16, Precision.FP32)


# A parser converts a variable's text. Its ValueError completes the sentence "NAME is 'text'".


def _make_choice_parser(*choices: str) -> Callable[[str], str]:
    def parse_choice(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"; set it to one of {', '.join(choices)}")
        return text.lower()

    return parse_choice


def _parse_boolean(text: str) -> bool:
    return _make_choice_parser("0", "1")(text) == "1"


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError("; set it to a whole number above 0")
    return int(text)


def _parse_url(text: str) -> str:
    if not text.startswith(("https://", "http://", "mailto:")):
        raise ValueError("; set it to a URL that starts with https:// or mailto:")
    return text


def _parse_path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(", in an unknown user's home directory; write the full path") from None


def _parse_path_or_hub_id(text: str) -> str:
    _parse_path(text)
    return text


def _parse_toml_path(text: str) -> Path:
    if not (path := _parse_path(text)).is_file():
        raise ValueError(", which is not a file; set it to the path of a TOML file")
    return path


def _parse_file(text: str) -> Path:
    if not (path := _parse_path(text)).is_file():
        raise ValueError(", which is not a file")
    return path


def _parse_directory_or_yaml_path(text: str) -> Path:
    if not (path := _parse_path(text)).is_dir() and not (path.is_file() and path.suffix.lower() in (".yaml", ".yml")):
        raise ValueError(", which is not a directory or a YAML file")
    return path


def _bind_variable(name: str, parse: Callable[[str], Any] = str, **field_options: Any) -> Any:
    return field(metadata={"variable": name, "parse": parse}, **field_options)


@dataclass(frozen=True)
class Settings:
    # A Hub id, a directory, MINIATURE or RANDOM.
    model_repo: str = _bind_variable("H3_MODEL_REPO", _parse_path_or_hub_id)
    quant: Precision = _bind_variable("H3_QUANT", _make_choice_parser(*Precision))
    device: str = field()  # type: ignore[misc]  # "cuda" or "cpu"; mypy takes the fields above for defaults
    cache: Path = _bind_variable("H3_CACHE", _parse_path)  # converted weights, the miniature and compiled packages
    gpu_size: str = _bind_variable("H3_GPU_SIZE", _make_choice_parser("xlarge", "large"), default="xlarge")
    debug: bool = _bind_variable("H3_DEBUG", _parse_boolean, default=False)
    terms_url: str = _bind_variable("H3_TERMS_URL", _parse_url, default=LICENSE_URL)
    # Where users report abuse. Empty means the Space's discussions.
    report_url: str = _bind_variable("H3_REPORT_URL", _parse_url, default="")
    api_key: str = _bind_variable("H3_API_KEY", default="", repr=False)  # guards the page and every API
    queue_size: int = _bind_variable("H3_QUEUE_SIZE", _parse_positive_integer, default=20)
    max_upload_mb: int = _bind_variable("H3_MAX_UPLOAD_MB", _parse_positive_integer, default=2048)  # per file
    # Retention of uploads and results. Above `keep_mb` in total, the oldest are deleted first.
    keep_seconds: int = _bind_variable("H3_KEEP_SECONDS", _parse_positive_integer, default=3600)
    keep_mb: int = _bind_variable("H3_KEEP_MB", _parse_positive_integer, default=10_240)
    space_id: str = _bind_variable("SPACE_ID", default="")  # OWNER/NAME on a Hugging Face Space
    safety: bool = _bind_variable("H3_SAFETY", _parse_boolean, default=False)  # always true on a Space
    # Each a directory, or a Hub id with an optional @REVISION.
    text_classifier: str = _bind_variable("H3_SAFETY_TEXT_MODEL", default=TEXT_CLASSIFIER)
    image_classifier: str = _bind_variable("H3_SAFETY_PICTURE_MODEL", default=IMAGE_CLASSIFIER)
    presets: Path | None = _bind_variable("H3_PRESETS", _parse_toml_path, default=None)  # additional presets
    # A file or a Hub id: the causal LoRA for stream requests that have none.
    stream_lora: str = _bind_variable("H3_STREAM_LORA", _parse_path_or_hub_id, default="")
    rewrite_model: str = _bind_variable("H3_REWRITE_MODEL", default="")  # a chat model; empty means the builder
    # An OpenAI-compatible server. Empty means Hugging Face's Inference Providers.
    rewrite_url: str = _bind_variable("H3_REWRITE_URL", default="")
    rewrite_token: str = _bind_variable("H3_REWRITE_TOKEN", default="", repr=False)
    # A ComfyUI installation, its models directory or a YAML file of model paths. The files found there replace
    # components of `model_repo`.
    comfyui_dir: Path | None = _bind_variable("H3_COMFYUI_DIR", _parse_directory_or_yaml_path, default=None)
    # Each a single file, or OWNER/REPO/FILE on the Hub, that replaces one component.
    transformer_file: str = _bind_variable("H3_TRANSFORMER_FILE", _parse_path_or_hub_id, default="")
    transformer_ref_file: str = _bind_variable("H3_TRANSFORMER_REF_FILE", _parse_path_or_hub_id, default="")
    text_encoder_file: str = _bind_variable("H3_TEXT_ENCODER_FILE", _parse_path_or_hub_id, default="")
    vae_file: str = _bind_variable("H3_VAE_FILE", _parse_path_or_hub_id, default="")
    audio_vae_file: str = _bind_variable("H3_AUDIO_VAE_FILE", _parse_path_or_hub_id, default="")
    # Each a local file that replaces the download of one add-on.
    light_decoder_file: Path | None = _bind_variable("H3_LIGHT_DECODER_FILE", _parse_file, default=None)
    tiny_decoder_file: Path | None = _bind_variable("H3_TINY_DECODER_FILE", _parse_file, default=None)
    upscaler_file: Path | None = _bind_variable("H3_UPSCALER_FILE", _parse_file, default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "quant", Precision(self.quant))  # Python callers may pass "int8"

    @property
    def packages_directory(self) -> Path:
        """The local repo of compiled packages. It is used when H3_AOTI_REPO is not set."""
        return self.cache / "packages"

    @property
    def package_variant(self) -> str:
        """The part of a compiled package's key that names its blocks and precision; see `h3_aoti.artifact_key`."""
        return f"fused-{self.quant}"

    @property
    def is_space(self) -> bool:
        return bool(self.space_id or os.environ.get("SPACES_ZERO_GPU"))

    @property
    def component_files(self) -> dict[str, str]:
        """The H3_*_FILE settings that are set, by component."""
        components = ("transformer", "transformer_ref", "text_encoder", "vae", "audio_vae")
        return {name: str(source) for name in components if (source := getattr(self, f"{name}_file"))}

    @property
    def uses_comfy_release(self) -> bool:
        return self.model_repo.partition("@")[0].lower() == COMFY_RELEASE.lower() and not Path(self.model_repo).is_dir()

    @property
    def comfy_release_revision(self) -> str | None:
        return (self.model_repo.partition("@")[2] or None) if self.uses_comfy_release else None

    @property
    def uses_single_files(self) -> bool:
        return bool(self.comfyui_dir or self.component_files or self.uses_comfy_release)


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Parse the variables in `environ`. The default model and precision depend on whether there is a GPU."""
    import torch

    def read_variable(variable: str, parse: Callable[[str], Any]) -> Any:
        text = environ.get(variable, "").strip()
        try:
            return parse(text) if text else None
        except ValueError as error:
            raise InputError(f"{variable} is {text!r}{error}.", param=variable) from None

    values = {entry.name: read_variable(**entry.metadata) for entry in fields(Settings) if entry.metadata}
    read_variable("H3_AOTI_REPO", _parse_path)
    has_gpu = torch.cuda.is_available()
    defaults: dict[str, Any] = {
        "model_repo": RELEASED if has_gpu else MINIATURE,
        "quant": Precision.INT8 if has_gpu else Precision.FP32,
        "device": "cuda" if has_gpu else "cpu",
        "cache": values["cache"] or Path("~/.cache/h3").expanduser(),
        "safety": bool(values["space_id"]),
    }
    settings = Settings(**defaults | {name: value for name, value in values.items() if value is not None})
    if settings.uses_single_files and values["model_repo"] is None:  # they do not fit the miniature
        settings = replace(settings, model_repo=RELEASED)

    if settings.space_id and not settings.safety:
        raise InputError("H3_SAFETY is 0, but a Space always checks requests; unset it.", param="H3_SAFETY")
    model, url = settings.rewrite_model, settings.rewrite_url
    if "://" in model or (url and not (model and url.startswith(("https:", "http:")))):
        raise InputError("Set H3_REWRITE_MODEL to a model name, and H3_REWRITE_URL, if at all, to an HTTP URL.")
    return settings
