"""Plans `upscale`: the clip at its own size, new or finished, and then a refinement at twice each side."""

from dataclasses import replace

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import CHUNK_FRAMES, FPS, MAX_WINDOW_FRAMES, UPSCALE_FACTOR
from h3_engine.plan.conditions import Condition, KeyframeCondition, SourceVideoCondition, UpscaleSourceCondition
from h3_engine.plan.plans import ClipPlan
from h3_engine.plan.tasks import ClipTask
from h3_engine.planning.addons import prepare_addon
from h3_engine.planning.clip import make_plan
from h3_engine.planning.input_reader import InputReader
from h3_engine.planning.preflight import ProbedInputs, check_seq_len, probe_inputs
from h3_engine.planning.references import load_keyframe
from h3_engine.planning.timeline_inputs import get_source_margins
from h3_engine.sampling.params import SamplingParams
from h3_engine.sampling.solver import get_step_sigmas
from h3_engine.schema.request import Request
from h3_engine.schema.resolution import Size, get_upscale_sizes, parse_canvas
from h3_engine.settings import Settings
from h3_engine.weights.checkpoint import Checkpoint

# Users report that a finished clip keeps its faces when it is refined from 0.63 to 0.7, and flickers from 0.9.
MAX_REFINEMENT_SIGMA = 0.7
_MINIATURE_REFINEMENT_SHIFT = 0.1  # puts the last step's sigma below 0.1


def make_upscale_plan(
    request: Request,
    checkpoint: Checkpoint,
    settings: Settings,
    base_sampling: SamplingParams,
    sampling: SamplingParams,
    reader: InputReader,
) -> ClipPlan:
    """Return a refinement task for each variation of a validated request.

    A new clip is each one's `base_task`, with `base_sampling`. The refinement runs the last steps of `sampling`.
    """
    refinement = replace(sampling, first_step=get_first_refinement_step(sampling))
    if checkpoint.kind == "miniature":  # trained at one size, it can remove only a trace of noise at another
        refinement = replace(refinement, video_shift=_MINIATURE_REFINEMENT_SHIFT, first_step=sampling.steps - 1)
    inputs = probe_inputs(request)
    if inputs.base_video is not None and request.canvas is None:
        request = _fit_to_video(request, inputs.base_video.size)
    base_plan, source = _plan_base_clip(request, inputs, checkpoint, base_sampling, reader)
    first_task = base_plan.tasks[0]
    size = width, height = first_task.width * UPSCALE_FACTOR, first_task.height * UPSCALE_FACTOR
    if base_plan.num_windows > 1:
        raise _make_too_long_error()
    if max(size) > limits.MAX_CANVAS_SIDE:
        message = f"upscale would give {width}x{height}, over {limits.MAX_CANVAS_SIDE} a side; choose a smaller canvas."
        raise InputError(message, param="upscale")

    # The prompt's embedding and the references do not depend on the size, so both passes share them.
    shared = (each for each in first_task.conditions if not isinstance(each, KeyframeCondition | SourceVideoCondition))
    conditions = (*_load_large_keyframes(request, first_task, inputs, reader), *shared, *filter(None, [source]))
    large_task = replace(first_task, width=width, height=height, sampling=refinement, conditions=conditions)
    check_seq_len(large_task.seq_len)
    large_task = replace(large_task, upscaler=prepare_addon("upscaler", checkpoint, settings, reader))
    tasks = tuple(
        replace(large_task, seed=task.seed, inputs_cached=task.inputs_cached, base_task=None if source else task)
        for task in base_plan.tasks
    )
    output = replace(base_plan.output, width=width, height=height, passthrough=None)
    return replace(base_plan, request=request, output=output, tasks=tasks)


def get_first_refinement_step(sampling: SamplingParams) -> int:
    """Return the first step whose video sigma is at most MAX_REFINEMENT_SIGMA, or else the last step.

    A distilled LoRA has seen only the levels of its own schedule, so the refinement uses no others.
    """
    if sampling.steps < 2:
        raise InputError("upscale needs 2 steps or more, since a single step starts from pure noise.", param="steps")
    is_low = [round(sigma, 4) <= MAX_REFINEMENT_SIGMA for sigma, _ in get_step_sigmas(sampling)]
    return max(1, is_low.index(True)) if any(is_low) else sampling.steps - 1


def _fit_to_video(request: Request, video_size: Size) -> Request:
    """Keep a video's detail and aspect ratio. An edit's default canvas would shrink 720p to 960x544."""
    canvas, size = get_upscale_sizes(video_size)
    request = replace(request, canvas="{}x{}".format(*canvas))
    if size == canvas or request.output_size is not None:
        return request
    width, height = (max(side * UPSCALE_FACTOR, limits.MIN_OUTPUT_SIDE) for side in size)
    return replace(request, output_size=f"{width}x{height}")


def _plan_base_clip(
    request: Request, inputs: ProbedInputs, checkpoint: Checkpoint, sampling: SamplingParams, reader: InputReader
) -> tuple[ClipPlan, UpscaleSourceCondition | None]:
    """Return a plan at the size before upscaling, and the finished clip if there is one."""
    if inputs.latents_path is not None:
        latents = reader.read_latents(inputs.latents_path, checkpoint)
        (width, height), num_frames = latents.size, latents.num_frames
        if num_frames > MAX_WINDOW_FRAMES:
            raise _make_too_long_error()
        if request.canvas is not None and parse_canvas(request.canvas)[0] != (width, height):
            message = f"The latents are {width}x{height}, and upscale doubles that size; leave out canvas."
            raise InputError(message, param="canvas")
        canvas, duration = f"{width}x{height}", num_frames / FPS
        warnings = []
        if request.duration != Request.duration and abs(request.duration * FPS - num_frames) > CHUNK_FRAMES:
            warnings.append(f"duration is not used: the clip is as long as its source, {duration:.2f} s.")
        request = replace(request, source=None, canvas=canvas, duration=duration, output_duration=None)
        source = UpscaleSourceCondition((width, height), num_frames, latents=latents)
        plan = make_plan(request, checkpoint, sampling, reader)
        return replace(plan, warnings=(*plan.warnings, *warnings)), source
    if inputs.base_video is None:
        return make_plan(request, checkpoint, sampling, reader), None
    if (inputs.base_video.duration or 0) * FPS > MAX_WINDOW_FRAMES + 1:
        raise _make_too_long_error()
    plan = make_plan(request, checkpoint, sampling, reader)  # as an edit of the whole video
    task = plan.tasks[0]
    assert task.source_video is not None
    return plan, UpscaleSourceCondition((task.width, task.height), task.num_frames, frames=task.source_video.frames)


def _load_large_keyframes(
    request: Request, task: ClipTask, inputs: ProbedInputs, reader: InputReader
) -> list[Condition]:
    """Load the keyframes of `task` at the upscaled size, padded like the source video so that they align with it."""
    x, y = get_source_margins(request, inputs.base_video, (task.width, task.height))
    size = task.width * UPSCALE_FACTOR, task.height * UPSCALE_FACTOR
    margins = x * UPSCALE_FACTOR, y * UPSCALE_FACTOR
    return [
        replace(keyframe, name=f"{keyframe.name}-upscaled", image=load_keyframe(info, size, margins, reader)[0])
        for keyframe, info in zip(task.keyframes, inputs.keyframes.values(), strict=True)
    ]


def _make_too_long_error() -> InputError:
    return InputError(f"upscale takes a clip of at most {limits.MAX_SECONDS} s; use a shorter one.", param="upscale")
