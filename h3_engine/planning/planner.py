"""The entry points of planning, for both kinds of request."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, overload

from h3_engine import prompting
from h3_engine.geometry import MAX_WINDOW_FRAMES
from h3_engine.pipeline.shot_cache import compute_alias_names, compute_model_digest, find_cached_tasks
from h3_engine.plan.plans import ClipPlan, Plan, PlanSummary, ShotCacheSpec, StreamPlan
from h3_engine.planning.addons import attach_decoder
from h3_engine.planning.clip import make_plan
from h3_engine.planning.delivery import add_delivery
from h3_engine.planning.input_reader import DECODING_READER, HeaderReader, InputReader
from h3_engine.planning.memory_fit import check_gpu_memory
from h3_engine.planning.presets import resolve_sampling
from h3_engine.planning.storyboard import make_storyboard_plan
from h3_engine.planning.stream import make_stream_plan
from h3_engine.planning.upscale import make_upscale_plan
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.constraints import get_frame_count, validate_request
from h3_engine.schema.request import Request, Shot, StreamRequest
from h3_engine.schema.serialization import load_storyboard_field
from h3_engine.schema.validators import make_value_error
from h3_engine.settings import Settings
from h3_engine.weights.checkpoint import Checkpoint

# Shots share one SamplingParams if only these fields differ, so a new field of Shot prevents sharing by default.
_SHOT_CONTENT_FIELDS = frozenset(
    ("prompt", "duration", "seed", "first_frame", "last_frame", "keyframes", "references", "soundtrack")
)


@overload
def plan_request(
    request: Request, checkpoint: Checkpoint, settings: Settings, *, weights_loaded: bool = ..., num_ranks: int = ...
) -> ClipPlan: ...
@overload
def plan_request(
    request: StreamRequest,
    checkpoint: Checkpoint,
    settings: Settings,
    *,
    weights_loaded: bool = ...,
    num_ranks: int = ...,
) -> StreamPlan: ...
def plan_request(
    request: Request | StreamRequest,
    checkpoint: Checkpoint,
    settings: Settings,
    *,
    weights_loaded: bool = False,
    num_ranks: int = 1,
) -> Plan:
    """Validate `request` and read every file that it names. Needs no weights and no GPU.

    Loading the weights creates the AdaLN folds of the presets' LoRAs, so a missing one is an error only with
    `weights_loaded`. `num_ranks` GPUs share each clip's activations by sequence parallelism.
    """
    plan = _plan_with_reader(request, checkpoint, settings, weights_loaded, DECODING_READER, num_ranks)
    if not isinstance(plan, ClipPlan) or not plan.shots:
        return plan
    return attach_shot_cache(plan, make_shot_cache(checkpoint, settings))


def plan_with_rewrite(
    request: Request | StreamRequest,
    checkpoint: Checkpoint,
    settings: Settings,
    check_plan: Callable[[Plan], None] | None = None,
    *,
    weights_loaded: bool = False,
    num_ranks: int = 1,
) -> tuple[Plan, prompting.Rewrite]:
    """Plan `request` with its prompts rewritten.

    `check_plan` is called on the result, and on the original plan before its prompts are sent to a chat model.
    """
    original = plan_request(request, checkpoint, settings, weights_loaded=weights_loaded, num_ranks=num_ranks)
    if check_plan and settings.rewrite_model:
        check_plan(original)
    rewrite = prompting.rewrite(original, settings)
    rewritten = plan_request(rewrite.request, checkpoint, settings, weights_loaded=weights_loaded, num_ranks=num_ranks)
    if check_plan:
        check_plan(rewritten)
    return replace(rewritten, warnings=rewritten.warnings + rewrite.warnings), rewrite


def make_shot_cache(checkpoint: Checkpoint, settings: Settings) -> ShotCacheSpec:
    return ShotCacheSpec(settings.cache / "shots", compute_model_digest(checkpoint, settings.quant))


def attach_shot_cache(plan: ClipPlan, shot_cache: ShotCacheSpec) -> ClipPlan:
    indices = find_cached_tasks(shot_cache, plan.tasks)
    alias_names = compute_alias_names(shot_cache, plan)
    return replace(plan, shot_cache=shot_cache, cached_task_indices=indices, alias_names=alias_names)


def summarize_request(
    request: Request | StreamRequest, checkpoint: Checkpoint, settings: Settings, *, weights_loaded: bool = False
) -> PlanSummary:
    """Return what `plan_request` would plan, from file headers alone.

    Faults in a file's content go unnoticed, and lengths are those that the headers state. No shot counts as cached.
    """
    plan = _plan_with_reader(request, checkpoint, settings, weights_loaded, HeaderReader())
    return PlanSummary(**{field.name: getattr(plan, field.name) for field in fields(PlanSummary)})


def _extends_or_edits(request: Request) -> bool:
    """Return whether a window of `request` starts from existing latents: an earlier window's, or an input's."""
    is_edit = request.source is not None and not request.upscale
    return bool(is_edit or request.extend or request.window_prompts) or get_frame_count(request) > MAX_WINDOW_FRAMES


def _plan_with_reader(
    request: Request | StreamRequest,
    checkpoint: Checkpoint,
    settings: Settings,
    weights_loaded: bool,
    reader: InputReader,
    num_ranks: int = 1,
) -> Plan:
    if isinstance(request, Request):
        request = load_storyboard_field(request)
    elif not isinstance(request, StreamRequest):
        raise make_value_error("request", request, "give a Request, such as Request(prompt)", "request")
    request = validate_request(request)
    plan = _TaskPlanner(checkpoint, settings, weights_loaded, reader).plan_tasks(request)
    header_planner = _TaskPlanner(checkpoint, settings, weights_loaded, HeaderReader())

    def plan_with_changes(changes: dict[str, Any]) -> Plan:
        return header_planner.plan_tasks(validate_request(replace(request, **changes)))

    check_gpu_memory(plan, plan_with_changes, checkpoint, settings, num_ranks)
    return add_delivery(plan, reader) if isinstance(plan, ClipPlan) else plan


class _TaskPlanner:
    """Plans one request, or several variants of it."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, weights_loaded: bool, reader: InputReader) -> None:
        self._checkpoint, self._settings, self._reader = checkpoint, settings, reader
        self._weights_loaded = weights_loaded
        self._resolve_sampling = partial(
            resolve_sampling,
            checkpoint=checkpoint,
            settings=settings,
            weights_loaded=weights_loaded,
            is_summary=not reader.reads_content,
        )
        self._samplings: dict[tuple[object, ...], SamplingParams] = {}  # shared, since a Hub LoRA costs a request

    def plan_tasks(self, request: Request | StreamRequest) -> Plan:
        """Plan a validated request, without its delivery."""
        if isinstance(request, StreamRequest):
            return make_stream_plan(request, self._checkpoint, self._settings, self._weights_loaded, self._reader)
        if request.storyboard:
            return make_storyboard_plan(request, self._checkpoint.kind, self._plan_clip, self._reader)
        return self._plan_clip(request)

    def _plan_clip(self, request: Request, num_preceding_frames: int = 0, is_continued: bool = False) -> ClipPlan:
        """The arguments are those of `storyboard.ShotPlanner`."""
        checkpoint, settings, reader = self._checkpoint, self._settings, self._reader
        needs_latents = is_continued or num_preceding_frames > 0 or _extends_or_edits(request)
        sampling = self._get_sampling(request, needs_latents)
        if request.upscale:
            # The upscaler takes a new clip's latents, which a pixel head's adapter does not denoise fully.
            is_pixel_base = request.source is None and sampling.decoder == "pixel_head"
            base_sampling = self._get_sampling(request, needs_latents=True) if is_pixel_base else sampling
            plan = make_upscale_plan(request, checkpoint, settings, base_sampling, sampling, reader)
        else:
            plan = make_plan(request, checkpoint, sampling, reader, num_preceding_frames)
        return attach_decoder(replace(plan, warnings=sampling.warnings + plan.warnings), checkpoint, settings, reader)

    def _get_sampling(self, request: Request, needs_latents: bool) -> SamplingParams:
        names = (field.name for field in fields(Shot) if field.name not in _SHOT_CONTENT_FIELDS)
        key = (*(getattr(request, name, None) for name in names), bool(request.references), needs_latents)
        if key not in self._samplings:
            self._samplings[key] = self._resolve_sampling(request, needs_latents=needs_latents)
        return self._samplings[key]
