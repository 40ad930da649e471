"""The request schema. Command-line flags, batch keys, API arguments, MCP schemas and mp4 tags derive from it.

The constructors do not validate; planning calls `constraints.validate_request`. Python and API callers may pass
fields by position, so add new fields at the end.
"""

# ruff: noqa: RUF009 (declare_option returns a dataclasses.field)

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, PlainValidator, SkipValidation, StrictBool

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import CHUNK_FRAMES, FPS
from h3_engine.schema.options import declare_option
from h3_engine.schema.resolution import parse_canvas, parse_output_size
from h3_engine.schema.stream_config import ChunkSize, Fraction, Sampler, StepCount, StreamConfig, WindowSize
from h3_engine.schema.validators import (
    FilePath,
    FileSource,
    Hint,
    LoraScale,
    MaxItems,
    OptionalPrompt,
    Prompt,
    Range,
    Text,
    convert_path,
    schema_config,
    validate_value,
)
from h3_engine.utils.in_memory_inputs import is_in_memory_input, write_temporary_file


class DefaultSeconds(float):
    """The type of the default duration, which tells it from the same number given explicitly."""


DEFAULT_SECONDS = DefaultSeconds(5)


def make_seconds_range(minimum: float, maximum: float, tolerance: float = 0) -> Range:
    return Range(minimum, maximum + tolerance, f"give a number of seconds from {minimum} to {maximum}")


def _format_size_pair(value: object) -> object:
    """Convert (width, height) to WIDTHxHEIGHT, and return any other value unchanged."""
    if isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(side, Integral) for side in value):
        return "{}x{}".format(*value)
    return value


def _check_canvas(value: object) -> object:
    text = _format_size_pair(value)
    parse_canvas(text)
    return text


def _check_output_size(value: object) -> object:
    text = _format_size_pair(value)
    parse_output_size(text)
    return text


def _check_lora_source(value: object) -> object:
    if is_in_memory_input(value):
        return write_temporary_file(value, "LoRA (in memory).safetensors")
    path = convert_path(value)
    return value if isinstance(value, str) else path  # only a str can be a Hub id


def _check_time_range(times: tuple[float, float]) -> tuple[float, float]:
    if times[1] <= times[0]:
        raise ValueError(f"runs from {times[0]:g} s to {times[1]:g} s; give an end after its start")
    return times


def _wrap_reference(value: Any) -> Any:
    return value if isinstance(value, Reference | dict) else Reference(value)


if TYPE_CHECKING:  # Python callers may also pass (width, height); see `FileSource`
    type SizeText = str | Any
else:
    SizeText = str

Canvas = Annotated[SizeText, BeforeValidator(_check_canvas)]
Seed = Annotated[int, Range(0, limits.MAX_SEED)]
SeedOrRandom = Annotated[int, Range(limits.RANDOM_SEED, limits.MAX_SEED)]
FileSeconds = Annotated[float, make_seconds_range(0, limits.MAX_FILE_SECONDS)]
ClipSeconds = Annotated[float, make_seconds_range(0, limits.MAX_LONG_SECONDS, tolerance=1)]
TimeRange = Annotated[
    tuple[ClipSeconds, ClipSeconds],
    Hint(f"give two times in seconds, from and to, between 0 and {limits.MAX_LONG_SECONDS}"),
    AfterValidator(_check_time_range),
]
# The tolerance admits a reported duration, which was rounded up to a chunk.
StreamSeconds = Annotated[float, make_seconds_range(limits.MIN_SECONDS, limits.MAX_STREAM_SECONDS, CHUNK_FRAMES / FPS)]
LoraSource = Annotated[FileSource, PlainValidator(_check_lora_source, json_schema_input_type=str)]

# "error_name" is what error messages call a field of a list item; {} is the item, such as "reference 2".


@schema_config
@dataclass(frozen=True)
class Reference:
    """An image, video or audio file. Its kind is detected from its content."""

    path: FilePath = field(metadata={"error_name": "{}"})
    start: FileSeconds = field(default=0.0, metadata={"error_name": "The start of {}"})
    # Whether a video's audio track is a reference too.
    sound: StrictBool = field(default=True, metadata={"error_name": "The sound switch of {}"})


@schema_config
@dataclass(frozen=True)
class Keyframe:
    """An image that the clip passes through. It has no label in the prompt."""

    # In an extension, measured from the first generated frame.
    seconds: ClipSeconds = field(metadata={"error_name": "The time of {}"})
    path: FilePath = field(metadata={"error_name": "{}"})


@schema_config
@dataclass(frozen=True)
class Lora:
    """A safetensors file, or OWNER/REPO[/FILE] on the Hub."""

    error_name: ClassVar[str] = "A LoRA"

    source: LoraSource = field(metadata={"error_name": "{}"})
    scale: LoraScale = field(default=1.0, metadata={"error_name": "{}'s scale"})
    # True if `source` is untrusted text, which is never read as a path. See `lora.sources.from_hub_id`.
    from_visitor: StrictBool = field(default=False, metadata={"is_internal": True})
    # The scale on audio tokens. None uses `scale`.
    audio_scale: LoraScale | None = field(default=None, metadata={"error_name": "{}'s audio scale"})


@schema_config
@dataclass(frozen=True)
class PromptChange:
    """A stream's prompt from the chunk that starts nearest to `seconds`, measured from the end of the opening."""

    seconds: FileSeconds = field(metadata={"error_name": "The time of {}"})
    prompt: Prompt = field(metadata={"error_name": "{}"})


References = Annotated[
    tuple[Annotated[Reference, BeforeValidator(_wrap_reference)], ...], MaxItems(limits.MAX_REFERENCES)
]
Loras = Annotated[tuple[Lora, ...], MaxItems(limits.MAX_LORAS)]
Keyframes = Annotated[tuple[Keyframe, ...], MaxItems(limits.MAX_KEYFRAMES)]

_SEED_HELP = "The seed. Default, or -1: a random one, which is reported."
_LORAS_HELP = (
    "LoRAs, each a safetensors file or OWNER/REPO[/FILE] on the Hub, with an optional scale, and another for audio."
)
_EMBED_PROMPT_HELP = "Stores the prompts in the mp4's settings tag, where anyone who has the file can read them."
_SAMPLING, _EDITING, _AUDIO, _DELIVERY = "sampling", "an existing video", "audio", "the mp4"


@schema_config
@dataclass(frozen=True)
class Shot:
    """One shot of a storyboard. A field that is None has the request's value, and a list is added to the request's."""

    prompt: Prompt = declare_option(MISSING, "What is seen and heard.")
    duration: Annotated[float, make_seconds_range(limits.MIN_SECONDS, limits.MAX_LONG_SECONDS)] | None = declare_option(
        None, "Its length in seconds."
    )
    seed: SeedOrRandom | None = declare_option(None, "The seed of the take to use. Default: the request's, else 0.")
    transition: Literal["cut", "continue"] = declare_option("cut", "How it follows the shot before it.")
    first_frame: FilePath | None = declare_option(None, "The image that it starts on.", api_name="image_path")
    last_frame: FilePath | None = declare_option(None, "The image that it ends on.", api_name="last_image_path")
    keyframes: Keyframes = declare_option((), "Images that it passes through.", key="keyframe")
    takes: Annotated[tuple[Seed, ...], MaxItems(limits.MAX_TAKES)] = declare_option(
        (), "The seeds of other takes, for reference. They are not generated.", is_stored=False
    )
    references: References = declare_option((), "References after the shared ones.", key="ref")
    loras: Loras = declare_option((), "LoRAs besides the shared ones.", key="lora")
    soundtrack: FilePath | None = declare_option(None, "Audio that this shot alone follows.")
    soundtrack_start: FileSeconds | None = declare_option(None, "The time in its soundtrack at which it starts.")
    preset: Text | None = declare_option(None, "Its preset.")
    steps: StepCount | None = declare_option(None, "Its denoising steps.")
    ref_size: Literal["match", "full"] | None = declare_option(None, "How its references are sized.")
    canvas: Canvas | None = declare_option(None, "The canvas, which is the same for all shots.")
    attention: Literal["dense", "sparse"] | None = declare_option(None, "Its attention.")
    step_cache: StrictBool | None = declare_option(None, "Whether it uses the step cache.")
    decoder: Literal["full", "light", "tiny"] | None = declare_option(None, "Its video decoder.")


@contextmanager
def label_shot_errors(number: int) -> Iterator[None]:
    """Start the message of any InputError with the shot's number, which counts from 1."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Shot {number}: {error}", code=error.code, param="storyboard") from None


def _validate_shots(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    _MAX_SHOTS.check_length(value, "shots")
    shots = []
    for number, shot in enumerate(value, 1):
        with label_shot_errors(number):
            shots.append(validate_value(Shot, shot, "" if isinstance(shot, Shot | dict) else "The shot"))
    return shots


_MAX_SHOTS = MaxItems(limits.MAX_SHOTS)
Shots = Annotated[tuple[Shot, ...], _MAX_SHOTS, BeforeValidator(_validate_shots)]


@schema_config
@dataclass(frozen=True)
class Request:
    """A request for a clip."""

    # `constraints.validate_request` requires it unless there is a storyboard.
    prompt: OptionalPrompt = declare_option(
        "",
        "What is seen and heard. References go by their labels: <Picture 1>, <Video 1>, <Audio 1>. "
        "With a storyboard it is optional, and precedes every shot's prompt.",
    )
    first_frame: FilePath | None = declare_option(
        None, "The image that the clip starts on, cropped to cover the canvas.", metavar="FILE", api_name="image_path"
    )
    last_frame: FilePath | None = declare_option(
        None, "The image that the clip ends on.", metavar="FILE", api_name="last_image_path"
    )
    references: References = declare_option(
        (), "Images, videos and audio files to refer to. Their order numbers the labels.", metavar="FILE", key="ref"
    )
    ref_size: Literal["match", "full"] = declare_option(
        "match", "match (the default) shrinks references to the canvas's area; full sizes them as diffusers does."
    )
    canvas: Canvas | None = declare_option(
        None,
        "WIDTHxHEIGHT, rounded to multiples of 32; an aspect ratio such as 9:16, at the area of 960x544; or a name "
        "such as 720p, which also sets output_size. Default: the ratio of output_size or of a keyframe, else 16:9.",
        group=_SAMPLING,
        metavar="WxH",
    )
    # Its maximum is rounded up to a clip's length, so `constraints.get_frame_count` validates it.
    duration: SkipValidation[float] = declare_option(
        DEFAULT_SECONDS,
        f"Seconds, {limits.MIN_SECONDS} to {limits.MAX_LONG_SECONDS} (default 5 per prompt), "
        "rounded up to 17n + 5 frames; "
        f"over {limits.MAX_SECONDS} it takes several windows. With extend, the seconds to add.",
        group=_SAMPLING,
        metavar="SECONDS",
    )
    seed: SeedOrRandom | None = declare_option(None, _SEED_HELP, group=_SAMPLING, metavar="N")
    preset: Text | None = declare_option(
        None,
        "turbo, flex, draft, fast, instant, quality, or a preset from H3_PRESETS.",
        group=_SAMPLING,
        metavar="NAME",
    )
    steps: StepCount | None = declare_option(
        None, f"Denoising steps, 1 to {limits.MAX_STEPS}. Default: the preset's.", group=_SAMPLING, metavar="N"
    )
    loras: Loras = declare_option((), _LORAS_HELP, group=_SAMPLING, metavar="FILE[:SCALE[:AUDIO_SCALE]]", key="lora")
    keyframes: Keyframes = declare_option(
        (), "Images that the clip passes through, each at a time in seconds.", metavar="SECONDS=FILE", key="keyframe"
    )
    soundtrack: FilePath | None = declare_option(
        None,
        "An audio file, or a video's audio track, that the video follows and the mp4 contains.",
        group=_AUDIO,
        metavar="FILE",
    )
    extend: FilePath | None = declare_option(
        None, "A video, or saved latents, to continue. The result includes it.", group=_EDITING, metavar="FILE"
    )
    source: FilePath | None = declare_option(
        None, "A video to edit with retake, mask, strength or new_sound, or to upscale.", group=_EDITING, metavar="FILE"
    )
    retake: TimeRange | None = declare_option(
        None, "The start and end, in seconds, of the part of source to regenerate.", group=_EDITING, metavar="FROM-TO"
    )
    mask: FilePath | None = declare_option(
        None, "An image that is white where source is regenerated.", group=_EDITING, metavar="FILE"
    )
    strength: Annotated[float, Range(limits.MIN_STRENGTH, 1)] | None = declare_option(
        None,
        f"Restyles source from this noise level, {limits.MIN_STRENGTH} to 1, and keeps its audio.",
        group=_EDITING,
        metavar="X",
    )
    new_sound: StrictBool = declare_option(False, "Keeps the frames of source and generates its audio.", group=_EDITING)
    window_prompts: Annotated[tuple[Prompt, ...], MaxItems(limits.MAX_WINDOW_PROMPTS)] = declare_option(
        (),
        "For a long video, the prompts of the windows after the first. The windows share the duration evenly; "
        "if there are more windows than prompts, the last prompt repeats.",
        metavar="TEXT",
        key="window_prompt",
    )
    variations: Annotated[int, Range(1, limits.MAX_VARIATIONS)] = declare_option(
        1,
        f"The number of clips, 1 (the default) to {limits.MAX_VARIATIONS}, with seed, seed + 1 and so on.",
        group=_SAMPLING,
        metavar="N",
        is_stored=False,  # each mp4 stores its own seed
    )
    soundtrack_start: FileSeconds | None = declare_option(
        None,
        "The time in soundtrack at which it starts. Default: 0 or, if the video to extend ends with it, that point.",
        group=_AUDIO,
        metavar="SECONDS",
    )
    keep_sound: StrictBool | None = declare_option(
        None,
        "Whether an edit keeps the audio of source. Default: with mask or strength, or if source has a soundtrack.",
        group=_EDITING,
    )
    music: FilePath | None = declare_option(
        None,
        "Audio to mix under the generated audio, with fades, and ducked under speech.",
        group=_AUDIO,
        metavar="FILE",
    )
    music_gain: Annotated[float, Range(limits.MIN_MUSIC_GAIN, limits.MAX_MUSIC_GAIN)] = declare_option(
        -12.0,
        f"The gain of music in dB, {limits.MIN_MUSIC_GAIN} to {limits.MAX_MUSIC_GAIN} (default -12).",
        group=_AUDIO,
        metavar="DB",
    )
    music_start: FileSeconds = declare_option(
        0.0, "The time in music at which the mp4 starts.", group=_AUDIO, metavar="SECONDS"
    )
    output_size: Annotated[SizeText, BeforeValidator(_check_output_size)] | None = declare_option(
        None,
        "The mp4's exact size, such as 1080x1920 or 1080p. The video is scaled to cover it, and cropped.",
        group=_DELIVERY,
        metavar="WxH",
    )
    output_duration: Annotated[float, make_seconds_range(limits.MIN_OUTPUT_SECONDS, limits.MAX_LONG_SECONDS)] | None = (
        declare_option(
            None,
            "The mp4's exact length in seconds. At least that much is generated, and the rest is cut.",
            group=_DELIVERY,
            metavar="SECONDS",
        )
    )
    # Python callers may also give the path of a file, which planning reads before it validates the request.
    storyboard: Shots = declare_option(
        (),
        "The shots of a film, which share the other options: a TOML, JSON or zip file, or a list of shots.",
        metavar="FILE",
    )
    decoder: Literal["full", "light", "tiny"] | None = declare_option(
        None,
        "The video decoder: full (the released one), light (Sol-H3-VAE) or tiny (taeh3). Default: the preset's.",
        group=_SAMPLING,
    )
    upscale: StrictBool = declare_option(
        False,
        "Doubles each side of the new clip, or of source (a video or saved latents), and refines it.",
        group=_SAMPLING,
    )
    attention: Literal["dense", "sparse"] | None = declare_option(
        None,
        "sparse is faster on long sequences, and dense is closer to the released model. Default: the preset's.",
        group=_SAMPLING,
    )
    embed_prompt: StrictBool = declare_option(False, _EMBED_PROMPT_HELP, group=_DELIVERY, is_stored=False)
    step_cache: StrictBool = declare_option(
        False, "With the quality preset, computes half of the steps and reuses their results.", group=_SAMPLING
    )


@schema_config
@dataclass(frozen=True)
class StreamRequest:
    """A request for a stream."""

    prompt: Prompt = declare_option(MISSING, "What is seen and heard.")
    canvas: Canvas | None = declare_option(
        None,
        "Text that starts with WIDTHxHEIGHT. Default: 832x448, or the opening's aspect ratio at that area.",
        metavar="WxH",
    )
    duration: StreamSeconds = declare_option(
        10.0,
        f"Seconds to generate after any opening, {limits.MIN_SECONDS} to {limits.MAX_STREAM_SECONDS} (default 10).",
        metavar="SECONDS",
    )
    seed: SeedOrRandom | None = declare_option(None, _SEED_HELP, metavar="N")
    steps: StepCount | None = declare_option(
        None, "Denoising steps per chunk, without the clean pass. Default: the LoRA's.", group=_SAMPLING, metavar="N"
    )
    loras: Loras = declare_option((), _LORAS_HELP, metavar="FILE[:SCALE[:AUDIO_SCALE]]", key="lora")
    opening: FilePath | None = declare_option(None, "A video whose end the stream continues.", metavar="FILE")
    chunk: ChunkSize | None = declare_option(
        None, "Latent frames per chunk; 5 decode to 17 frames. Default: the LoRA's.", group=_SAMPLING, metavar="N"
    )
    window: WindowSize | None = declare_option(
        None, "The number of recent chunks that a chunk attends to. Default: the LoRA's.", group=_SAMPLING, metavar="N"
    )
    sampler: Sampler | None = declare_option(
        None, "renoise is for few steps, euler for many. Default: the LoRA's.", group=_SAMPLING
    )
    noisy_context: StrictBool | None = declare_option(
        None, "Skips the clean pass, for a LoRA that was trained without it. Default: the LoRA's.", group=_SAMPLING
    )
    match_moments: Fraction = declare_option(
        0.0,
        "How far, from 0 (the default) to 1, each chunk's colors are corrected toward the first chunk's.",
        group=_SAMPLING,
        metavar="X",
    )
    prompt_changes: Annotated[tuple[PromptChange, ...], MaxItems(limits.MAX_WINDOW_PROMPTS)] = declare_option(
        (), "Later prompts, each from a time in seconds.", metavar="SECONDS=PROMPT", key="then"
    )
    decoder: Literal["full", "tiny"] = declare_option(
        "full",
        "The video decoder: full (the default) or tiny (taeh3), which is faster and less sharp.",
        group=_SAMPLING,
        is_stored=False,
    )
    embed_prompt: StrictBool = declare_option(False, _EMBED_PROMPT_HELP, group=_DELIVERY, is_stored=False)

    @property
    def config_overrides(self) -> dict[str, Any]:
        """The StreamConfig fields that this request sets."""
        values = {entry.name: getattr(self, entry.name, None) for entry in fields(StreamConfig)}
        return {name: value for name, value in values.items() if value is not None}
