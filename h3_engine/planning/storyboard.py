"""Plans a storyboard. A shot after a cut is planned as a clip, and a continuation as an extension in latent space.

No task depends on a later shot or on its position in the film, so that the shot cache can reuse it. The exception is
that a continued shot cannot use a pixel head.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from h3_engine.geometry import FPS, TAIL_FRAMES
from h3_engine.plan.conditions import ReferenceCondition
from h3_engine.plan.plans import ClipPlan, ShotSpec
from h3_engine.plan.tasks import ClipTask
from h3_engine.planning.clip import resolve_size
from h3_engine.planning.input_reader import InputReader
from h3_engine.planning.preflight import probe_audio, probe_inputs
from h3_engine.planning.soundtrack import get_dialogue_warnings, load_soundtrack, slice_soundtrack
from h3_engine.schema.request import DEFAULT_SECONDS, Request, label_shot_errors
from h3_engine.schema.shots import get_shot_end_frames, get_shot_requests, get_shot_seconds

# (a shot's request, the frames since the last cut that it continues, whether the next shot continues it) -> its plan
ShotPlanner = Callable[[Request, int, bool], ClipPlan]


def make_storyboard_plan(
    request: Request, checkpoint_kind: str, plan_shot: ShotPlanner, reader: InputReader
) -> ClipPlan:
    """Return the tasks of all shots of a validated request, in order."""
    shot_requests = get_shot_requests(request)
    end_frames = get_shot_end_frames(request)
    canvas, warnings = _resolve_canvas(request, shot_requests, checkpoint_kind)
    soundtrack = None
    if request.soundtrack is not None:
        info = probe_audio("soundtrack", Path(request.soundtrack))
        soundtrack, soundtrack_warnings = load_soundtrack(info, request.soundtrack_start, end_frames[-1], reader)
        warnings += soundtrack_warnings + get_dialogue_warnings(each.prompt for each in shot_requests)

    shots: list[ShotSpec] = []
    tasks: list[ClipTask] = []
    shot_warnings: list[list[str]] = []
    shared_inputs: dict[Any, ClipTask] = {}
    for shot, plan, chain_start in _iter_planned_shots(request, shot_requests, canvas, plan_shot):
        for number, task in enumerate(plan.tasks, 1):
            task = _share_references(task, plan.request, shared_inputs)
            if soundtrack is not None:
                soundtrack_origin = -chain_start  # the film's first frame, counted as the task's window is
                audio = slice_soundtrack(soundtrack, soundtrack_origin, task.window, number)
                task = task if audio is None else replace(task, conditions=(*task.conditions, audio))
            tasks.append(task)
        shots.append(shot)
        shot_warnings.append([warning for warning in plan.warnings if warning not in warnings])

    warnings += _merge_shot_warnings(shot_warnings) + _get_duration_warnings(request, end_frames)
    return ClipPlan(
        request=request,
        output=replace(plan.output, num_frames=end_frames[-1], seed=request.seed or 0),
        tasks=tuple(tasks),
        warnings=tuple(warnings),
        reference_labels=shots[0].reference_labels[: len(request.references)],
        shots=tuple(shots),
    )


def _iter_planned_shots(
    request: Request, shot_requests: Sequence[Request], canvas: str, plan_shot: ShotPlanner
) -> Iterator[tuple[ShotSpec, ClipPlan, int]]:
    """Yield each shot's position in the film, its plan, and the frame of the film at which its chain starts.

    A chain is a shot after a cut and the shots that continue it. It is generated as one video, so a plan's windows and
    `output.num_frames` count from the chain's start. Only a chain's last shot is trimmed to its requested end.
    """
    requested_end_frames = get_shot_end_frames(request)
    transitions = [shot.transition for shot in request.storyboard]
    next_transitions = [*transitions[1:], "cut"]
    start_frame = chain_start = num_chain_frames = first_task_index = 0
    for index, shot_request in enumerate(shot_requests):
        if transitions[index] == "cut":
            chain_start = start_frame
            num_chain_frames = 0
        is_continued = next_transitions[index] == "continue"
        with label_shot_errors(index + 1):
            plan = plan_shot(replace(shot_request, canvas=canvas), num_chain_frames, is_continued)
        num_chain_frames = plan.output.num_frames  # with this shot
        # The last TAIL_FRAMES of a continued shot belong to the next one, which blends them with its own.
        generated_end_frame = chain_start + num_chain_frames
        end_frame = generated_end_frame - TAIL_FRAMES if is_continued else requested_end_frames[index]
        shot = ShotSpec(
            request=plan.request,
            transition=transitions[index],
            start_frame=start_frame,
            num_frames=end_frame - start_frame,
            task_range=range(first_task_index, first_task_index + len(plan.tasks)),
            reference_labels=plan.reference_labels,
        )
        yield shot, plan, chain_start
        start_frame = end_frame
        first_task_index = shot.task_range.stop


def _resolve_canvas(request: Request, shot_requests: Sequence[Request], checkpoint_kind: str) -> tuple[str, list[str]]:
    """Return the canvas of all shots, which by default follows the film's first keyframe, and warnings."""
    probed_inputs = []
    for number, shot_request in enumerate(shot_requests, 1):
        with label_shot_errors(number):
            probed_inputs.append(probe_inputs(shot_request))
    inputs = next((each for each in probed_inputs if each.keyframes), probed_inputs[0])
    size, warnings = resolve_size(request, inputs, None, checkpoint_kind)
    return "{}x{}".format(*size), warnings


def _share_references(task: ClipTask, request: Request, shared_inputs: dict[Any, ClipTask]) -> ClipTask:
    """Use the decoded references of an earlier task, if they are equal, so that a plan holds one copy of them."""
    if not task.references:
        return task
    # Equal files give equal references if they are trimmed to the same length.
    lengths = [(each.shape, 0 if each.frames is None else len(each.frames)) for each in task.references]
    earlier = shared_inputs.setdefault((request.references, request.ref_size, *lengths), task)
    conditions = (
        earlier.references[each.number - 1] if isinstance(each, ReferenceCondition) else each
        for each in task.conditions
    )
    prompt_inputs = replace(task.prompt_inputs, vision_inputs=earlier.prompt_inputs.vision_inputs)
    return replace(task, conditions=tuple(conditions), prompt_inputs=prompt_inputs)


def _merge_shot_warnings(shot_warnings: Sequence[Sequence[str]]) -> list[str]:
    """List each warning once, with the numbers of its shots unless it applies to all of them."""
    numbers_by_warning: dict[str, list[str]] = {}
    for number, warnings in enumerate(shot_warnings, 1):
        for warning in warnings:
            numbers_by_warning.setdefault(warning, []).append(str(number))
    return [
        warning if len(numbers) == len(shot_warnings) else f"Shot {', '.join(numbers)}: {warning}"
        for warning, numbers in numbers_by_warning.items()
    ]


def _get_duration_warnings(request: Request, end_frames: Sequence[int]) -> list[str]:
    warnings = []
    start_frames = [0, *end_frames[:-1]]
    num_last_shot_frames = end_frames[-1] - start_frames[-1]
    if num_last_shot_frames != round(get_shot_seconds(request, request.storyboard[-1]) * FPS):
        warnings.append(f"To match output_duration, the last shot lasts {num_last_shot_frames / FPS:.2f} s.")
    if request.duration not in (None, DEFAULT_SECONDS) and all(shot.duration for shot in request.storyboard):
        warnings.append("duration is not used, since every shot has its own; output_duration sets the film's length.")
    return warnings
