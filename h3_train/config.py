"""A run's configuration, read from a TOML file. Every key except `version` has a default."""

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import PlainValidator

from h3_engine import geometry, limits
from h3_engine.distributed.env import get_world_size
from h3_engine.errors import InputError
from h3_engine.lora.loader import read_adapter
from h3_engine.lora.sources import is_hub_id
from h3_engine.model.block import MAX_LORA_RANK
from h3_engine.schema.resolution import Size, parse_canvas
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.schema.validators import (
    MaxItems,
    Prompt,
    Range,
    Text,
    convert_path,
    make_unknown_key_error,
    make_value_error,
    schema_config,
    validate_value,
)
from h3_engine.utils.paths import check_input_file, get_display_name
from h3_engine.weights.checkpoint import Checkpoint

VERSION = 1
Objective = Literal["flow", "diffusion-forcing", "self-forcing", "few-step"]
OBJECTIVES: tuple[Objective, ...] = get_args(Objective)
CAUSAL_OBJECTIVES, DISTILLATION_OBJECTIVES = ("diffusion-forcing", "self-forcing"), ("self-forcing", "few-step")
DEFAULT_RANK = 32
UNDISTILLED_STEPS = 24  # sampling steps
_MAX_TEXT_BYTES = 2**20
_SAMPLING_KEYS = ("steps", "sampler", "video_shift", "audio_shift", "chunk", "window", "noisy_context")
# The keys that only some objectives accept.
_OBJECTIVES_BY_KEY = {
    **dict.fromkeys(("teacher", "critic_steps", "critic_learning_rate"), DISTILLATION_OBJECTIVES),
    **dict.fromkeys(("position_gap", "sampling.chunk", "sampling.window", "sampling.noisy_context"), CAUSAL_OBJECTIVES),
    **dict.fromkeys(("first_frame", "last_frame", "references"), ("flow",)),
    "training_adapter": ("flow", "diffusion-forcing"),
}

_StepCount = Annotated[int, Range(1, 10**7)]
_LearningRate = Annotated[float, Range(1e-9, 1)]
_Path = Annotated[Path, PlainValidator(convert_path)]


@schema_config
@dataclass(frozen=True)
class TrainingConfig:
    """The field names are the keys of the TOML file and of run.json."""

    objective: Objective
    sampling: StreamConfig  # how the trained LoRA is to be sampled
    steps: _StepCount = 1000
    batch: Annotated[int, Range(1, 4096)] = 1  # clips per step, over all ranks
    learning_rate: _LearningRate = 1e-4
    warmup: Annotated[int, Range(0, 10**7)] = 20  # steps
    rank: Annotated[int, Range(1, MAX_LORA_RANK)] | None = None  # None: that of `start` or `teacher`, or DEFAULT_RANK
    seed: Annotated[int, Range(0, limits.MAX_SEED)] = 0
    start: _Path | None = None  # the initial LoRA
    canvas: Size | None = None  # None keeps each clip's aspect ratio
    duration: Annotated[float, Range(0.9, limits.MAX_SECONDS + 0.1)] = 5.0
    audio_weight: Annotated[float, Range(0, 100)] = 1.0
    held_out: Annotated[int, Range(0, 1000)] | None = None  # None: a tenth of the clips
    save_every: _StepCount = 250
    sample_prompts: Annotated[tuple[Prompt, ...], MaxItems(16)] | None = None  # None: one caption
    position_gap: Annotated[float, Range(0, 3600)] = 0.0  # the maximum, in seconds
    teacher: _Path | None = None
    critic_steps: Annotated[int, Range(1, 100)] = 5  # per student update
    critic_learning_rate: _LearningRate = 1e-4
    trigger: Prompt | None = None  # is in every caption, and is the caption of a file that has none
    first_frame: bool = False  # whether each clip is conditioned on its own first frame
    last_frame: bool = False
    references: _Path | None = None  # the directory of each clip's references
    training_adapter: Text | None = None  # the path or Hub id of a frozen LoRA that applies only in training

    @property
    def transformer(self) -> str:
        """The name of the component that is trained."""
        return "transformer" if self.references is None else "transformer_ref"

    @property
    def is_causal(self) -> bool:
        return self.objective in CAUSAL_OBJECTIVES

    @property
    def is_distillation(self) -> bool:
        return self.objective in DISTILLATION_OBJECTIVES

    @property
    def num_frames(self) -> int:
        return geometry.round_frames_up(round(self.duration * geometry.FPS))

    @property
    def shifts(self) -> tuple[float, float]:
        return self.sampling.video_shift, self.sampling.audio_shift


def get_default_config(objective: Objective) -> TrainingConfig:
    if objective == "self-forcing":  # shorter clips, since every chunk stays in the KV cache until the backward
        return TrainingConfig(objective, StreamConfig(), learning_rate=2e-5, duration=3.0)
    if objective == "few-step":  # euler is the sampler of `h3 generate`, unless a preset names another
        return TrainingConfig(objective, StreamConfig(sampler="euler"), learning_rate=2e-5)
    return TrainingConfig(objective, StreamConfig(steps=UNDISTILLED_STEPS, sampler="euler"))


def read_text_file(path: Path, max_bytes: int = _MAX_TEXT_BYTES) -> str:
    """Read a config or a caption in UTF-8 or UTF-16, with any line endings."""
    check_input_file(path, max_bytes)
    content = path.read_bytes()
    try:
        return "\n".join(content.decode(json.detect_encoding(content)).splitlines()).strip()
    except UnicodeDecodeError:
        raise InputError(f"{get_display_name(path)} is not UTF-8 text; save it as UTF-8.") from None


def read_config(path: Path | None, checkpoint: Checkpoint) -> tuple[TrainingConfig, list[str]]:
    """Return the config and its warnings. If `path` is None, return the defaults."""
    if path is None:
        return parse_config({"version": VERSION}, Path(), checkpoint)
    text = read_text_file(path)
    try:
        return parse_config(tomllib.loads(text), path.absolute().parent, checkpoint)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{get_display_name(path)} is not valid TOML: {error}.") from None
    except InputError as error:
        raise InputError(f"{get_display_name(path)}: {error}") from None


def parse_config(
    table: Mapping[str, Any], base_directory: Path, checkpoint: Checkpoint
) -> tuple[TrainingConfig, list[str]]:
    """Return the config and its warnings. Relative paths are resolved against `base_directory`."""
    values = dict(table)
    if type(version := values.pop("version", None)) is not int or version != VERSION:
        raise make_value_error("version", version, f"start the file with version = {VERSION}")
    objective = validate_value(Objective, values.get("objective", "flow"), "objective")
    if not isinstance(sampling := values.pop("sampling", {}), dict):
        raise make_value_error("sampling", sampling, "write it as a [sampling] table")
    for key in (*values, *(f"sampling.{key}" for key in sampling)):
        if objective not in _OBJECTIVES_BY_KEY.get(key, OBJECTIVES):
            raise InputError(f"{key} is only for {' and '.join(_OBJECTIVES_BY_KEY[key])}; remove it.")
    values["canvas"], warnings = parse_canvas(values["canvas"]) if "canvas" in values else (None, [])
    config = validate_value(TrainingConfig, vars(get_default_config(objective)) | {"batch": get_world_size()} | values)
    if config.batch % get_world_size():
        raise make_value_error("batch", config.batch, f"give a multiple of the {get_world_size()} ranks")

    def resolve_path(path: Path | str) -> Path:
        # Unlike Path.expanduser, os.path.expanduser does not raise for an unknown user.
        return base_directory / os.path.expanduser(path)  # noqa: PTH111

    start, teacher, references = (
        path and resolve_path(path) for path in (config.start, config.teacher, config.references)
    )
    adapter = config.training_adapter
    if adapter and (os.path.lexists(resolve_path(adapter)) or not is_hub_id(adapter)):
        adapter = str(resolve_path(adapter))
    config = replace(config, start=start, teacher=teacher, references=references, training_adapter=adapter)
    if teacher and _read_lora_stream_config(teacher, checkpoint):
        raise InputError("teacher is a causal LoRA, and a teacher must be bidirectional; give one trained by flow.")
    if (merged := checkpoint.causal_lora()) and objective != "flow":  # the teacher would be causal too
        raise InputError(
            f"{merged.name} is a causal LoRA, merged into these weights, so the result of {objective} could not be "
            "used; set H3_MODEL_REPO to the unmerged checkpoint, and start to the LoRA."
        )
    return replace(config, sampling=_parse_sampling(sampling, config, checkpoint)), warnings


def _parse_sampling(table: dict[str, Any], config: TrainingConfig, checkpoint: Checkpoint) -> StreamConfig:
    for key in table:
        if key not in _SAMPLING_KEYS:
            raise make_unknown_key_error(key, _SAMPLING_KEYS, "sampling")
    defaults = replace(config.sampling, video_shift=checkpoint.video_shift, audio_shift=checkpoint.audio_shift)
    if config.start and config.is_causal and (inherited := _read_lora_stream_config(config.start, checkpoint)):
        defaults = replace(inherited, steps=defaults.steps, sampler=defaults.sampler)
    return validate_value(StreamConfig, vars(defaults) | table, "sampling")


def _read_lora_stream_config(path: Path, checkpoint: Checkpoint) -> StreamConfig | None:
    return read_adapter(path, "transformer", checkpoint.configs["transformer"]).stream_config
