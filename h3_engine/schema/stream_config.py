"""The sampling parameters of a stream, and their entry in a causal LoRA's safetensors header."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from pydantic import StrictBool

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.schema.validators import Range, schema_config, validate_integer, validate_value

VERSION = 1
STREAM_KEY = "h3_stream"
FEW_STEP_KEY = "h3_few_step"  # marks a LoRA for clips, for which only the steps, the sampler and the shifts apply
CLEAN_TIMESTEP = 0.999  # the timestep of text tokens, and of video and audio tokens when they are cached

StepCount = Annotated[int, Range(1, limits.MAX_STEPS)]
ChunkSize = Annotated[int, Range(1, limits.MAX_CHUNK_LATENTS)]
WindowSize = Annotated[int, Range(0, limits.MAX_WINDOW_CHUNKS)]
Sampler = Literal["renoise", "euler"]
Shift = Annotated[float, Range(0.1, 100)]
Fraction = Annotated[float, Range(0, 1)]


@schema_config
@dataclass(frozen=True)
class StreamConfig:
    """The defaults are the RAVEN adapter's. The field names are stored in LoRA headers and mp4 tags."""

    chunk: ChunkSize = 5  # latent frames
    window: WindowSize = 2  # the recent chunks that a chunk attends to, besides the prompt and the attention sink
    steps: StepCount = 4
    sampler: Sampler = "renoise"
    video_shift: Shift = 12.0
    audio_shift: Shift = 3.0
    noisy_context: StrictBool = False  # cache the last step's keys and values, and skip the clean pass
    match_moments: Fraction = 0.0  # how far a chunk's per-channel mean and std move toward the attention sink's


def serialize_stream_config(config: StreamConfig, key: str = STREAM_KEY) -> dict[str, str]:
    """Return the safetensors metadata entry that marks a LoRA as trained for `config`."""
    return {key: json.dumps({"version": VERSION, **asdict(config)})}


def read_stream_config(metadata: Mapping[str, str], lora_name: str, key: str = STREAM_KEY) -> StreamConfig | None:
    """Parse the entry `key` of a LoRA's safetensors metadata. Return None if there is none."""
    if key not in metadata:
        return None
    try:
        stored = dict(json.loads(metadata[key]))
        version = validate_integer("version", stored.pop("version"), 1, 2**31)
        if version <= VERSION:
            return validate_value(StreamConfig, stored)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        message = f"{lora_name} has damaged stream settings in its header; use the file as it was saved."
        raise InputError(message) from error
    raise InputError(f"{lora_name} has stream settings of version {version}, newer than {VERSION}; update to use it.")
