"""Finds the largest similar requests that are within a limit."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from h3_engine.geometry import FPS, GRID, Window, round_frames_up
from h3_engine.limits import MAX_ASPECT, MIN_SECONDS
from h3_engine.plan.workload import ClipWorkload, StreamWorkload, Workload
from h3_engine.sampling.chunks import split_into_chunks
from h3_engine.schema.resolution import Size

MIN_SIDE, MIN_STEPS = 256, 4  # a smaller request is not worth suggesting

Candidates = Iterator[tuple[str, Workload]]  # (the change to the request, its workload), largest first


def find_smaller_requests(
    workload: Workload, is_within_limit: Callable[[Workload], bool]
) -> list[tuple[str, Workload]]:
    """Return the largest canvas, duration and step count that each suffice alone, or else a combination."""

    def find_first_fit(candidates: Candidates) -> tuple[str, Workload] | None:
        return next((candidate for candidate in candidates if is_within_limit(candidate[1])), None)

    searches = (_iter_smaller_sizes(workload), _iter_shorter_durations(workload), _iter_fewer_steps(workload))
    options = [option for candidates in searches if (option := find_first_fit(candidates))]
    if not options and _can_change_duration(workload):
        shortest = _with_duration(workload, MIN_SECONDS)
        if option := find_first_fit(_iter_smaller_sizes(shortest)):
            options.append((f"duration {MIN_SECONDS} with {option[0]}", option[1]))
    return options


def iter_smaller_canvases(width: int, height: int) -> Iterator[Size]:
    """Yield the smaller sizes on the grid with about the same aspect ratio, largest first."""
    short_side, long_side = sorted((width, height))
    for new_short in range(short_side - GRID, MIN_SIDE - 1, -GRID):
        new_long = min(round(long_side * new_short / short_side / GRID) * GRID, MAX_ASPECT * new_short)
        yield (new_long, new_short) if width >= height else (new_short, new_long)


def _iter_smaller_sizes(workload: Workload) -> Candidates:
    if isinstance(workload, ClipWorkload) and workload.extends_latents:
        return
    for width, height in iter_smaller_canvases(workload.width, workload.height):
        yield f"canvas {width}x{height}", _with_size(workload, width, height)


def _iter_shorter_durations(workload: Workload) -> Candidates:
    if _can_change_duration(workload):
        num_prefix_frames = workload.num_prefix_frames if isinstance(workload, StreamWorkload) else 0
        for seconds in range((workload.num_frames - num_prefix_frames) // FPS, MIN_SECONDS - 1, -1):
            yield f"duration {seconds}", _with_duration(workload, seconds)


def _iter_fewer_steps(workload: Workload) -> Candidates:
    sampling = workload.sampling
    has_fixed_steps = sampling.sigmas or sampling.computed_steps or sampling.first_step
    if isinstance(workload, ClipWorkload) and not has_fixed_steps:  # a stream's LoRA was trained for its steps
        for steps in range(sampling.steps - 1, MIN_STEPS - 1, -1):
            yield f"{steps} steps", replace(workload, sampling=replace(sampling, steps=steps))


def _can_change_duration(workload: Workload) -> bool:
    return isinstance(workload, StreamWorkload) or not workload.has_base_video


def _with_size(workload: Workload, width: int, height: int) -> Workload:
    """References and vision tokens would shrink too but keep their size here, so the estimate errs high."""
    if isinstance(workload, StreamWorkload):
        return replace(workload, width=width, height=height)
    shapes = (
        replace(shape, size=(width, height)) if shape.follows_resolution else shape for shape in workload.conditions
    )
    return replace(workload, width=width, height=height, conditions=tuple(shapes))


def _with_duration(workload: Workload, seconds: int) -> Workload:
    num_frames = round_frames_up(seconds * FPS)
    if isinstance(workload, ClipWorkload):
        return replace(workload, window=Window.from_length(num_frames))
    num_frames += workload.num_prefix_frames
    num_prefix_latents = len(workload.chunks[0].video) if workload.num_prefix_frames else 0
    chunks = split_into_chunks(num_frames, workload.config.chunk, num_prefix_latents)
    return replace(workload, num_frames=num_frames, chunks=tuple(chunks))
