"""Parses a presets file: TOML with one table per preset and transformer, such as `[turbo.fl2va]`."""

import os
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import StrictBool

from h3_engine.errors import InputError
from h3_engine.limits import MAX_STEPS
from h3_engine.lora.formats import MAX_ALPHA
from h3_engine.lora.sources import is_hub_id
from h3_engine.sampling.params import DEFAULT_KEEP_RATIO, DecoderName
from h3_engine.schema.stream_config import Shift, StepCount
from h3_engine.schema.validators import (
    FilePath,
    LoraScale,
    MaxItems,
    Range,
    Text,
    make_value_error,
    schema_config,
    validate_value,
)
from h3_engine.utils.paths import check_input_file, get_display_name

VERSION = 1
BUILT_IN_FILE = Path(__file__).with_name("presets.toml")
_MAX_FILE_BYTES = 2**20
_MIN_SIGMA_GAP = 1e-4  # closer levels could be equal in float32 after the shift
_TRANSFORMERS = {"fl2va": "transformer", "ref2va": "transformer_ref"}
_Sigma = Annotated[float, Range(0.001, 1)]
_StepIndex = Annotated[int, Range(0, MAX_STEPS)]


@schema_config
@dataclass(frozen=True, kw_only=True)
class _PresetTable:
    """The keys of one table in the file."""

    lora: FilePath | None = None
    latent_lora: FilePath | None = None  # replaces `lora` in a request that cannot use the pixel head
    scale: LoraScale | None = None
    alpha: Annotated[float, Range(0.001, MAX_ALPHA)] | None = None  # for a LoRA file that states none
    steps: StepCount | None = None
    video_shift: Shift | None = None  # None uses the checkpoint's
    audio_shift: Shift | None = None
    sampler: Literal["euler", "renoise"] = "euler"
    attention: Literal["dense", "sparse"] = "dense"
    keep_ratio: Annotated[float, Range(0.01, 1)] = DEFAULT_KEEP_RATIO
    dense_steps: _StepIndex | None = None
    decoder: DecoderName = "full"
    sigmas: Annotated[tuple[_Sigma, ...], MaxItems(MAX_STEPS)] | None = None  # before the shift, without the final 0
    computed_steps: Annotated[tuple[_StepIndex, ...], MaxItems(MAX_STEPS)] | None = None  # with `Request.step_cache`
    bf16_keyframes: StrictBool = False
    revision: Text | None = None  # of the LoRA's repo
    sha256: Text | None = None  # of the LoRA's file
    preload: StrictBool = True  # whether the LoRA is downloaded at startup, or at first use
    summary: Text | None = None


@dataclass(frozen=True, kw_only=True)
class Preset(_PresetTable):
    """A table with its defaults resolved. Each LoRA is a local `Path`, or a `str` with a Hub id."""

    name: str
    steps: int = 0
    scale: float = 1.0
    summary: str = ""
    is_built_in: bool = False


@cache
def read_preset_file(path: Path) -> dict[str, dict[str, Preset]]:
    """Return the file's presets by name, then by transformer."""
    check_input_file(path, _MAX_FILE_BYTES)
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{get_display_name(path)} is not valid TOML: {error}.") from None
    try:
        if (version := content.pop("version", None)) != VERSION:
            raise make_value_error("version", version, f"start the file with version = {VERSION}")
        return {name: _parse_preset(name, tables, path) for name, tables in content.items()}
    except InputError as error:
        raise InputError(f"{get_display_name(path)}: {error}") from None


def _parse_preset(name: str, tables: object, path: Path) -> dict[str, Preset]:
    if not re.fullmatch(r"[\w-]{1,40}", name):
        raise make_value_error("A preset's name", name, "use up to 40 letters, digits and hyphens")
    modes = ", ".join(_TRANSFORMERS)
    if not isinstance(tables, dict) or not tables:
        raise make_value_error(name, tables, f"write a table with some of {modes}")
    for mode in tables:
        if mode not in _TRANSFORMERS:
            raise InputError(f"The key {mode[:40]!r} of {name} is unknown; use {modes}.")
    return {_TRANSFORMERS[mode]: _parse_table(name, mode, values, path) for mode, values in tables.items()}


def _parse_table(name: str, mode: str, values: Any, path: Path) -> Preset:
    table = validate_value(_PresetTable, values, f"{name}.{mode}")

    def locate_lora(key: str) -> Path | str | None:
        if (file := getattr(table, key)) is None:
            return None
        local_path = path.absolute().parent / file
        return values[key] if is_hub_id(values[key]) and not os.path.lexists(local_path) else local_path

    lora = locate_lora("lora")
    if table.latent_lora is not None and table.decoder != "pixel_head":
        raise InputError(f"{name}.{mode} has a latent_lora, which only the decoder pixel_head needs; remove it.")
    if lora is None and (table.scale is not None or table.alpha is not None):
        raise InputError(f"{name}.{mode} has a scale or an alpha but no lora; name its LoRA.")
    if table.revision is not None and not isinstance(lora, str):
        raise InputError(f"{name}.{mode} has a revision, and its lora is not a Hub id; remove the revision.")
    if table.sha256 is not None and (lora is None or not re.fullmatch(r"[0-9a-fA-F]{64}", table.sha256)):
        raise make_value_error(f"{name}.{mode}.sha256", table.sha256, "give the 64 hexadecimal digits of its lora")
    resolved: dict[str, Any] = {
        "lora": lora,
        "latent_lora": locate_lora("latent_lora"),
        "steps": _resolve_steps(f"{name}.{mode}", table),
        "scale": 1.0 if table.scale is None else table.scale,
        "sha256": table.sha256 and table.sha256.lower(),
        "summary": table.summary or "",
    }
    return Preset(name=name, is_built_in=path == BUILT_IN_FILE, **vars(table) | resolved)


def _resolve_steps(label: str, table: _PresetTable) -> int:
    """Return the table's number of steps, after checking its lists against it."""
    steps = table.steps
    if (sigmas := table.sigmas) is not None:
        if sigmas[:1] != (1,) or any(first - second < _MIN_SIGMA_GAP for first, second in pairwise(sigmas)):
            raise make_value_error(f"{label}.sigmas", list(sigmas), "give decreasing noise levels that start with 1")
        if steps not in (None, len(sigmas)):
            raise make_value_error(f"{label}.steps", steps, f"sigmas has {len(sigmas)} levels; remove steps")
        steps = len(sigmas)
    if steps is None:
        raise InputError(f"{label}.steps is missing; give steps or sigmas.")
    if (computed := table.computed_steps) is not None and (0 not in computed or max(computed) >= steps):
        hint = f"give step indices from 0 to {steps - 1}, 0 among them"
        raise make_value_error(f"{label}.computed_steps", list(computed), hint)
    return steps
