"""Plans a clip request. The cheap checks come first: fields, then headers, then content."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from h3_engine.distributed.env import get_world_size
from h3_engine.errors import InputError
from h3_engine.geometry import FPS, OVERLAP_FRAMES, count_clip_tokens
from h3_engine.model.text_encoder import PromptInputs
from h3_engine.plan.conditions import KeyframeCondition, ReferenceCondition
from h3_engine.plan.plans import ClipPlan, OutputSpec
from h3_engine.plan.tasks import ClipTask
from h3_engine.plan.workload import Mode, get_transformer_name
from h3_engine.planning.input_reader import DECODING_READER, InputReader
from h3_engine.planning.loras import get_zero_lora_warnings
from h3_engine.planning.preflight import (
    MediaSelection,
    ProbedInputs,
    check_seq_len,
    count_min_reference_tokens,
    has_keyframes,
    probe_inputs,
    select_references,
)
from h3_engine.planning.references import (
    get_reference_labels,
    get_total_duration_warnings,
    load_keyframe,
    load_reference,
)
from h3_engine.planning.soundtrack import resolve_soundtrack_fields
from h3_engine.planning.timeline import Timeline, build_timeline
from h3_engine.planning.timeline_inputs import TimelineInputs, get_source_margins, load_timeline_inputs
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.constraints import resolve_seed, validate_request
from h3_engine.schema.events import Latents
from h3_engine.schema.request import Request
from h3_engine.schema.resolution import Size, get_default_canvas, get_video_canvas, parse_canvas, parse_output_size
from h3_engine.weights.checkpoint import Checkpoint

_ANCHORS: dict[str, Literal[0, -1]] = {"first_frame": 0, "last_frame": -1}


@dataclass(frozen=True)
class _Content:
    """The decoded files and the tokenized prompts of a request."""

    keyframes: list[KeyframeCondition]  # indexed in the request's time
    references: list[ReferenceCondition]
    prompts: list[PromptInputs]  # per window
    timeline_inputs: TimelineInputs
    warnings: list[str]

    @property
    def mode(self) -> Mode:
        return "ref2va" if self.references else "fl2va" if self.keyframes else "t2va"


def make_plan(
    request: Request,
    checkpoint: Checkpoint,
    sampling: SamplingParams,
    reader: InputReader = DECODING_READER,
    num_preceding_frames: int = 0,
) -> ClipPlan:
    """Validate `request`, decode its files, and return a task for each window or variation.

    For a shot that continues others, `num_preceding_frames` counts the frames generated since the last cut.
    """
    request = validate_request(request)
    inputs = probe_inputs(request)
    latents = None if inputs.latents_path is None else reader.read_latents(inputs.latents_path, checkpoint)
    size, size_warnings = resolve_size(request, inputs, latents, checkpoint.kind)
    selections = select_references(request.references, request.ref_size, size, has_keyframes(request))
    timeline = build_timeline(request, latents or inputs.base_video or num_preceding_frames or None, reader)
    request, soundtrack_warnings = resolve_soundtrack_fields(request, inputs, timeline, reader)
    _check_variations(request, timeline)

    content = _load_content(request, inputs, latents, selections, timeline, size, checkpoint, reader)
    passthrough = content.timeline_inputs.passthrough
    output = OutputSpec(*size, timeline.num_output_frames, resolve_seed(request), request.variations, passthrough)
    warnings = (
        *size_warnings,
        *content.warnings,
        *_get_causal_lora_warnings(sampling, checkpoint, content.mode),
        *get_zero_lora_warnings(sampling.loras),
        *get_total_duration_warnings(content.references),
        *content.timeline_inputs.warnings,
        *_get_window_warnings(timeline),
        *soundtrack_warnings,
    )
    return ClipPlan(
        request=request,
        output=output,
        tasks=_make_tasks(request, timeline, content, output, sampling),
        warnings=tuple(dict.fromkeys(warnings)),
        reference_labels=get_reference_labels(content.references),
    )


def _check_variations(request: Request, timeline: Timeline) -> None:
    if request.variations > 1 and (num_windows := len(timeline.windows)) > 1:
        raise InputError(
            f"This video takes {num_windows} windows, and variations are of one; ask for one video at a time."
        )


def _load_content(
    request: Request,
    inputs: ProbedInputs,
    latents: Latents | None,
    selections: Sequence[MediaSelection],
    timeline: Timeline,
    size: Size,
    checkpoint: Checkpoint,
    reader: InputReader,
) -> _Content:
    keyframe_indices = _get_keyframe_indices(request, timeline)  # first, since it raises without decoding anything
    references, reference_warnings = _load_references(request, selections, timeline, size, checkpoint, reader)
    margins = get_source_margins(request, inputs.base_video, size)
    keyframes, keyframe_warnings = _load_keyframes(inputs, keyframe_indices, size, margins, reader)
    prompts = _tokenize_window_prompts(request, len(timeline.windows), keyframes, references, checkpoint, reader)
    if timeline.num_request_frames < timeline.num_output_frames:
        # The anchor -1 means the last generated frame, which is trimmed here, so position that keyframe by its index.
        keyframes = [replace(keyframe, anchor=None) if keyframe.anchor == -1 else keyframe for keyframe in keyframes]
    timeline_inputs = load_timeline_inputs(request, timeline, size, inputs, latents, reader)
    return _Content(keyframes, references, prompts, timeline_inputs, reference_warnings + keyframe_warnings)


def _make_tasks(
    request: Request, timeline: Timeline, content: _Content, output: OutputSpec, sampling: SamplingParams
) -> tuple[ClipTask, ...]:
    """Return a task for each window, or for each variation of the only window."""
    has_reference_video = any(reference.kind == "video" for reference in content.references)
    sampling = replace(sampling, has_reference_video=has_reference_video)
    is_plain_clip = len(timeline.windows) == 1 and not timeline.num_base_frames
    max_text_tokens = None if is_plain_clip else max(len(prompt.token_ids) for prompt in content.prompts)
    tasks = []
    for index, window in enumerate(timeline.windows):
        keyframes = content.keyframes
        if not is_plain_clip:
            keyframes = _select_window_keyframes(request, keyframes, timeline, index)
        task = ClipTask(
            mode=content.mode,
            width=output.width,
            height=output.height,
            seed=output.seed,
            sampling=sampling,
            prompt_inputs=content.prompts[index],
            conditions=(*keyframes, *content.references, *content.timeline_inputs.conditions[index]),
            window=replace(window, max_text_tokens=max_text_tokens),
        )
        check_seq_len(task.seq_len)
        tasks.append(task)
    later_seeds = range(output.seed + 1, output.seed + output.num_variations)
    return (*tasks, *(replace(tasks[0], seed=seed, inputs_cached=True) for seed in later_seeds))


def check_world_size(checkpoint: Checkpoint, transformer: str) -> None:
    """Check that sequence parallelism can give every rank at least one attention head."""
    num_heads = checkpoint.configs[transformer]["num_attention_heads"]
    world_size = get_world_size()
    if world_size > num_heads:
        raise InputError(
            f"{checkpoint.name} has {num_heads} attention heads, too few for {world_size} ranks to share one clip; "
            f"use at most {num_heads} ranks, or --batch."
        )


def resolve_size(
    request: Request, inputs: ProbedInputs, latents: Latents | None, checkpoint_kind: str
) -> tuple[Size, list[str]]:
    """Return the output's (width, height), and warnings about `request.canvas`."""
    requested_size, warnings = (
        (None, []) if request.canvas is None else parse_canvas(request.canvas, crops_to_name=True)
    )
    if latents is not None:
        width, height = latents.size
        if requested_size not in (None, (width, height)):
            raise InputError(f"The latents are {width}x{height}, and an extension keeps that size; leave out canvas.")
        return (width, height), warnings
    if inputs.base_video is not None:
        return requested_size or get_video_canvas(inputs.base_video.size, checkpoint_kind), warnings
    if request.output_size is not None:
        return requested_size or get_default_canvas(parse_output_size(request.output_size), checkpoint_kind), warnings
    keyframe_size = next((info.size for info in inputs.keyframes.values()), None)
    return requested_size or get_default_canvas(keyframe_size, checkpoint_kind), warnings


def _get_keyframe_indices(request: Request, timeline: Timeline) -> dict[str, int]:
    """Return each keyframe's frame index in the request's time, by field."""
    num_frames = timeline.num_request_frames
    indices = {field: anchor % num_frames for field, anchor in _ANCHORS.items() if getattr(request, field) is not None}
    for number, keyframe in enumerate(request.keyframes, 1):
        if (index := round(keyframe.seconds * FPS)) > num_frames:
            raise InputError(
                f"keyframe {number} is at {keyframe.seconds:g} s, and the clip ends at {num_frames / FPS:.2f} s; "
                "give an earlier time."
            )
        indices[f"keyframe {number}"] = min(index, num_frames - 1)
    fields_by_index: dict[int, str] = {}
    for field, index in indices.items():
        if (other := fields_by_index.setdefault(index, field)) != field:
            raise InputError(f"{other} and {field} fall on the same frame; move or remove one of them.")
        if request.retake and not request.retake[0] * FPS - 1 <= index <= request.retake[1] * FPS:
            raise InputError(f"{field} lies outside the retake, where the source is kept; move it or widen the retake.")
    return indices


def _load_references(
    request: Request,
    selections: Sequence[MediaSelection],
    timeline: Timeline,
    size: Size,
    checkpoint: Checkpoint,
    reader: InputReader,
) -> tuple[list[ReferenceCondition], list[str]]:
    """Decode the references, checking the sequence length before each one, so that no file is decoded in vain."""
    num_frames = max(window.num_frames for window in timeline.windows)
    num_target_tokens = count_clip_tokens(num_frames, size[1], size[0])
    check_seq_len(num_target_tokens)
    num_prompt_tokens = len(checkpoint.processor.tokenizer.tokenize(request.prompt))
    token_counts = [count_min_reference_tokens(selection, num_frames) for selection in selections]
    references, warnings = [], []
    for index, selection in enumerate(selections):
        check_seq_len(num_prompt_tokens + sum(token_counts) + num_target_tokens)
        reference, reference_warnings = load_reference(selection, num_frames, index + 1, reader)
        token_counts[index] = max(token_counts[index], reference.num_tokens)
        references.append(reference)
        warnings += reference_warnings
    return references, warnings


def _load_keyframes(
    inputs: ProbedInputs, indices: dict[str, int], size: Size, margins: Size, reader: InputReader
) -> tuple[list[KeyframeCondition], list[str]]:
    keyframes, warnings = [], []
    for field, info in inputs.keyframes.items():
        image, image_warnings = load_keyframe(info, size, margins, reader)
        name = field.replace("_", "-").replace(" ", "")
        label = f"The {field.replace('_', ' ')}" if field in _ANCHORS else field.capitalize()
        keyframes.append(KeyframeCondition(name, label, indices[field], image, _ANCHORS.get(field)))
        warnings += image_warnings
    return keyframes, warnings


def _select_window_keyframes(
    request: Request, keyframes: Sequence[KeyframeCondition], timeline: Timeline, window_index: int
) -> list[KeyframeCondition]:
    """Return the keyframes among the frames that a window generates, indexed from the window's start."""
    window = timeline.windows[window_index]
    has_overlap = window.start > 0 or request.extend is not None
    generated_range = range(OVERLAP_FRAMES if has_overlap else 0, window.num_frames)
    return [
        replace(keyframe, frame_index=index, anchor=None)
        for keyframe in keyframes
        if (index := keyframe.frame_index + timeline.origin - window.start) in generated_range
    ]


def _tokenize_window_prompts(
    request: Request,
    num_windows: int,
    keyframes: Sequence[KeyframeCondition],
    references: Sequence[ReferenceCondition],
    checkpoint: Checkpoint,
    reader: InputReader,
) -> list[PromptInputs]:
    """Return each window's prompt. It shows the references or, without any, the window's first and last frame."""
    anchor_images = {keyframe.anchor: keyframe.image for keyframe in keyframes if keyframe.anchor is not None}
    vision_inputs: dict[tuple[int, ...], dict] = {}  # one copy, however many windows use it

    @cache
    def tokenize_window(prompt: str, anchors: tuple[Literal[0, -1], ...]) -> PromptInputs:
        images = [
            ReferenceCondition(n, "image", anchor_images[anchor][None], None) for n, anchor in enumerate(anchors, 1)
        ]
        result = reader.tokenize_prompt(prompt, references or images, checkpoint.processor)
        return replace(result, vision_inputs=vision_inputs.setdefault(anchors, result.vision_inputs))

    prompts, results = (request.prompt, *request.window_prompts), []
    for index in range(num_windows):
        anchors = () if references else tuple(anchor for anchor in anchor_images if anchor % num_windows == index)
        results.append(tokenize_window(prompts[min(index, len(prompts) - 1)], anchors))
    return results


def _get_causal_lora_warnings(sampling: SamplingParams, checkpoint: Checkpoint, mode: Mode) -> list[str]:
    names = [lora.name for lora in sampling.active_loras if lora.strength and lora.adapter.stream_config]
    if merged_lora := checkpoint.causal_lora(get_transformer_name(mode)):
        names.append(merged_lora.name)
    return [
        f"{name} was trained to stream, not to make a clip at once; use h3 stream or the Live tab." for name in names
    ]


def _get_window_warnings(timeline: Timeline) -> list[str]:
    if len(timeline.windows) == 1:
        return []
    starts = ", ".join(f"{(window.start - timeline.origin) / FPS:.2f}" for window in timeline.windows)
    return [f"The {len(timeline.windows)} windows start at {starts} s; a prompt's times count from its window's start."]
