"""Plans a stream request, and validates the prompts that are sent to a running stream."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from h3_engine import geometry, limits
from h3_engine.errors import InputError
from h3_engine.geometry import CHUNK_FRAMES, CHUNK_LATENTS, FPS, MAX_SEQ_LEN, SAMPLES_PER_LATENT
from h3_engine.kernels.backend import select_backend
from h3_engine.lora.types import ActiveLora
from h3_engine.media.media_info import MediaInfo
from h3_engine.model.text_encoder import PromptInputs
from h3_engine.pipeline.memory_budget import GB
from h3_engine.pipeline.prompt_channel import write_prompt
from h3_engine.plan.conditions import PrefixVideoCondition
from h3_engine.plan.plans import OutputSpec, StreamPlan
from h3_engine.plan.tasks import StreamTask
from h3_engine.planning.addons import prepare_decoder
from h3_engine.planning.input_reader import DECODING_READER, InputReader
from h3_engine.planning.loras import build_lora_set, get_zero_lora_warnings, read_loras
from h3_engine.planning.preflight import probe_video
from h3_engine.planning.presets import get_stream_preset, load_preset_lora
from h3_engine.planning.prompt_inputs import tokenize_prompt
from h3_engine.planning.timeline import count_video_frames
from h3_engine.planning.timeline_inputs import load_video_audio
from h3_engine.sampling.chunks import Chunk, get_first_audio_latent, get_first_frame, split_into_chunks
from h3_engine.sampling.kv_cache import count_cache_tokens, get_cache_bytes, get_slot_tiles
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.constraints import get_frame_count, resolve_seed, validate_request
from h3_engine.schema.request import PromptChange, StreamRequest
from h3_engine.schema.resolution import Size, get_crop_warnings, get_default_canvas, parse_canvas, shrink_to_area
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.schema.validators import validate_prompt
from h3_engine.settings import Settings
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.configs import apply_defaults

DEFAULT_STREAM_CANVAS = (832, 448)
MAX_PREFIX_FRAMES = 3 * CHUNK_FRAMES  # every chunk attends to all of them
LIVE_PROMPT_TOKENS = 1024  # the KV cache always has capacity for a prompt of this length
MAX_CACHE_BYTES = 40 * GB
RAVEN = "mvp-lab/MiniMax-H3-RAVEN-Streaming-LoRA"

_MAX_PREFIX_VIDEO_SECONDS = limits.MAX_STREAM_SECONDS + 5  # so that any stream's mp4 can be continued
_MAX_TRAINED_SECONDS = 15
_PROMPT_CHANGE = "a change of prompt"
_TRAINED_FIELDS = ("chunk", "window", "steps", "sampler", "noisy_context")


def get_unavailable_reason(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """Return why a request without a causal LoRA of its own cannot be streamed, or None if it can."""
    # A local copy of MiniMax-H3, or a store with a merged LoRA, is "custom" and has the released size.
    has_released_size = checkpoint.transformer_config["hidden_size"] == apply_defaults("transformer", {})["hidden_size"]
    is_minimax_h3 = checkpoint.kind == "released" or (checkpoint.kind == "custom" and has_released_size)
    if not is_minimax_h3 or checkpoint.causal_lora() or get_stream_preset(checkpoint, settings):
        return None
    return (
        "MiniMax-H3 was trained on whole clips and flickers when it is streamed as it is; add a causal LoRA, "
        f"such as {RAVEN} or one from h3 train, or set H3_STREAM_LORA to one."
    )


def make_stream_plan(
    request: StreamRequest,
    checkpoint: Checkpoint,
    settings: Settings,
    weights_loaded: bool = False,
    reader: InputReader = DECODING_READER,
) -> StreamPlan:
    """Validate `request`, decode its opening, and return its one task. The cheap checks come first."""
    request = validate_request(request)
    requested_size, warnings = (None, []) if request.canvas is None else parse_canvas(request.canvas)
    video = (
        None if request.opening is None else probe_video("opening", Path(request.opening), _MAX_PREFIX_VIDEO_SECONDS)
    )
    width, height = size = requested_size or _get_default_size(video, checkpoint.kind)
    loras, trained_config = _resolve_loras(request, checkpoint, settings)
    config = replace(trained_config or StreamConfig(), **request.config_overrides)

    prefix, prefix_warnings = (None, []) if video is None else _load_prefix(video, size, reader)
    num_prefix_frames = 0 if prefix is None else len(prefix.frames)
    num_frames = num_prefix_frames + get_frame_count(request)
    chunks = split_into_chunks(num_frames, config.chunk, num_prefix_frames // CHUNK_FRAMES * CHUNK_LATENTS)
    prompt_inputs = tokenize_prompt(request.prompt, (), checkpoint.processor)
    scheduled_prompts = _schedule_prompts(request.prompt_changes, chunks, num_prefix_frames, checkpoint)
    prompt_lengths = [len(prompt.token_ids) for prompt in (prompt_inputs, *scheduled_prompts.values())]
    max_text_tokens = max(LIVE_PROMPT_TOKENS, *prompt_lengths)
    cache_bytes = _check_cache_size(chunks, size, max_text_tokens, config, checkpoint, settings)

    lora_set = build_lora_set(loras, "transformer", checkpoint, settings, weights_loaded)
    task = StreamTask(
        width=width,
        height=height,
        seed=resolve_seed(request),
        sampling=replace(SamplingParams.from_stream_config(config), loras=lora_set),
        prompt_inputs=prompt_inputs,
        conditions=() if prefix is None else (prefix,),
        num_frames=num_frames,
        config=config,
        chunks=tuple(chunks),
        scheduled_prompts=scheduled_prompts,
        max_text_tokens=max_text_tokens,
        cache_bytes=cache_bytes,
        decoder=prepare_decoder(request.decoder, checkpoint, settings, reader),
    )
    warns_of_live_prompts = trained_config is not None and not request.prompt_changes
    return StreamPlan(
        request=request,
        output=OutputSpec(width, height, num_frames, task.seed),
        tasks=(task,),
        warnings=(
            *warnings,
            *prefix_warnings,
            *get_zero_lora_warnings(lora_set),
            *_get_training_warnings(request, config, trained_config, checkpoint),
        ),
        live_prompt_warnings=(_format_training_warning([_PROMPT_CHANGE]),) if warns_of_live_prompts else (),
    )


def send_prompt(plan: StreamPlan, checkpoint: Checkpoint, prompt: str, channel: Path) -> None:
    """Queue `prompt` for the next chunk, replacing any pending prompt.

    The first generated chunk always uses the request's prompt.
    """
    prompt_inputs = tokenize_prompt(validate_prompt(prompt), (), checkpoint.processor)
    num_tokens, max_tokens = len(prompt_inputs.token_ids), plan.task.max_text_tokens
    if num_tokens > max_tokens:
        raise InputError(
            f"The new prompt has {num_tokens:,} tokens, and this stream has room for {max_tokens:,}; shorten it."
        )
    write_prompt(channel, prompt, prompt_inputs)


def merge_live_prompts(plan: StreamPlan, prompts_by_chunk: Mapping[int, str]) -> StreamPlan:
    """Add the prompts that were sent while the stream ran to its request's `prompt_changes`."""
    task = plan.task
    changes = dict(zip(sorted(task.scheduled_prompts), plan.request.prompt_changes, strict=True))
    for index, prompt in prompts_by_chunk.items():
        changes[index] = PromptChange(round(_get_start_seconds(task.chunks[index], task.num_prefix_frames), 2), prompt)
    return replace(
        plan, request=replace(plan.request, prompt_changes=tuple(changes[index] for index in sorted(changes)))
    )


def _check_cache_size(
    chunks: Sequence[Chunk],
    size: Size,
    max_text_tokens: int,
    config: StreamConfig,
    checkpoint: Checkpoint,
    settings: Settings,
) -> int:
    """Return the KV cache's size in bytes. Raise if it is over a limit."""
    latent_size = geometry.get_latent_shape(1, size[1], size[0])[1:]
    tiles = get_slot_tiles(chunks, latent_size, max_text_tokens, config.window)
    hint = "choose a smaller canvas, chunk or window"
    if (num_tokens := count_cache_tokens(tiles)) > MAX_SEQ_LEN:
        raise InputError(
            f"The stream's cache would hold {num_tokens:,} tokens, over the {MAX_SEQ_LEN:,} allowed; {hint}."
        )
    backend = select_backend(settings.device)
    cache_bytes = get_cache_bytes(tiles, checkpoint.configs["transformer"], settings.quant, backend)
    if cache_bytes > MAX_CACHE_BYTES:
        raise InputError(
            f"The stream's cache needs {cache_bytes / GB:.1f} GiB and may have {MAX_CACHE_BYTES // GB} GiB; {hint}."
        )
    return cache_bytes


def _get_start_seconds(chunk: Chunk, num_prefix_frames: int) -> float:
    """Return a chunk's start time, counted from the end of the prefix."""
    return (get_first_frame(chunk.video.start) - num_prefix_frames) / FPS


def _schedule_prompts(
    changes: Sequence[PromptChange], chunks: Sequence[Chunk], num_prefix_frames: int, checkpoint: Checkpoint
) -> dict[int, PromptInputs]:
    """Assign each prompt change to the chunk that starts nearest to its time."""
    first_generated_index = int(num_prefix_frames > 0)
    scheduled = {}
    start_times = [_get_start_seconds(chunk, num_prefix_frames) for chunk in chunks]
    for change in changes:
        if len(chunks) <= first_generated_index + 1:
            raise InputError(
                "The stream is one chunk, so its prompt cannot change; make it longer, or its chunks shorter."
            )
        distances = [abs(start - change.seconds) for start in start_times]
        index = min(range(first_generated_index, len(chunks)), key=distances.__getitem__)
        if index == first_generated_index or index in scheduled:
            raise InputError(
                f"The prompt at {change.seconds:g} s starts with the same chunk as the one before it, which would "
                f"never be used; keep them {start_times[first_generated_index + 1]:.2f} s or more apart."
            )
        scheduled[index] = tokenize_prompt(change.prompt, (), checkpoint.processor)
    return scheduled


def _get_default_size(video: MediaInfo | None, checkpoint_kind: str) -> Size:
    if checkpoint_kind == "miniature":
        return get_default_canvas(None, checkpoint_kind)
    if video is None:
        return DEFAULT_STREAM_CANVAS
    return shrink_to_area(get_default_canvas(video.size, checkpoint_kind), math.prod(DEFAULT_STREAM_CANVAS))


def _resolve_loras(
    request: StreamRequest, checkpoint: Checkpoint, settings: Settings
) -> tuple[list[ActiveLora], StreamConfig | None]:
    """Return the LoRAs to apply, and the config that the causal one was trained with.

    The stream preset's LoRA is added only if neither the request nor the checkpoint has a causal one.
    """
    if "transformer" not in checkpoint.configs:
        raise InputError(f"{checkpoint.name} has no transformer, which a stream needs.")
    loras = read_loras(request.loras, "transformer", checkpoint, settings)
    causal = [(lora.name, lora.adapter.stream_config) for lora in loras if lora.adapter.stream_config and lora.strength]
    if merged_lora := checkpoint.causal_lora():
        causal.insert(0, (f"{merged_lora.name}, merged into the weights,", merged_lora.stream_config or StreamConfig()))
    if len(causal) > 1:
        (first, _), (second, _), *_ = causal
        raise InputError(f"{first} and {second} are both causal, and a stream takes one; remove {second}.")
    if causal:
        return loras, causal[0][1]
    if preset := get_stream_preset(checkpoint, settings):
        preset_lora = load_preset_lora(preset, "transformer", checkpoint, settings)
        # H3_STREAM_LORA declares the file causal, even if its header has no stream config.
        return [preset_lora, *loras], preset_lora.adapter.stream_config or StreamConfig()
    if reason := get_unavailable_reason(checkpoint, settings):
        raise InputError(reason)
    return loras, None


def _load_prefix(video: MediaInfo, size: Size, reader: InputReader) -> tuple[PrefixVideoCondition, list[str]]:
    """Decode the video's last whole VAE chunks of 17 frames, which are encoded without lookahead."""
    num_video_frames = count_video_frames(video, reader, _MAX_PREFIX_VIDEO_SECONDS)
    num_frames = min(MAX_PREFIX_FRAMES, num_video_frames - num_video_frames % CHUNK_FRAMES)
    start = num_video_frames - num_frames
    warnings = get_crop_warnings(video.name, video.size, size)
    if start:
        warnings.append(
            f"The stream starts with the last {num_frames / FPS:.2f} s of {video.name}, and goes on from there."
        )
    num_samples = get_first_audio_latent(num_frames // CHUNK_FRAMES * CHUNK_LATENTS) * SAMPLES_PER_LATENT
    waveform = load_video_audio(video, start / FPS, num_samples, reader)
    return PrefixVideoCondition(
        reader.read_frame_range(video, range(start, num_video_frames), size), waveform
    ), warnings


def _get_training_warnings(
    request: StreamRequest, config: StreamConfig, trained_config: StreamConfig | None, checkpoint: Checkpoint
) -> list[str]:
    """Warn of everything in the request that the causal LoRA was not trained for."""
    if trained_config is None:
        warning = "There is no causal LoRA, and weights that were not trained to stream flicker."
        return [] if checkpoint.kind == "random" else [warning]
    is_untrained = {
        **{
            f"{name} {getattr(config, name)}": getattr(config, name) != getattr(trained_config, name)
            for name in _TRAINED_FIELDS
        },
        "an opening": request.opening is not None,
        _PROMPT_CHANGE: bool(request.prompt_changes),
        f"more than {_MAX_TRAINED_SECONDS} s": request.duration > _MAX_TRAINED_SECONDS + 1,
    }
    features = [feature for feature, untrained in is_untrained.items() if untrained]
    return [_format_training_warning(features)] if features else []


def _format_training_warning(features: Sequence[str]) -> str:
    return f"The causal LoRA was not trained for {' or '.join(features)}."
