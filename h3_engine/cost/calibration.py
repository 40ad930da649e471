"""Fits the cost model's rates to a few short tasks on the current GPU."""

from collections.abc import Callable, Generator, Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch

from h3_engine.cost.rates import Rates, get_sm_count
from h3_engine.cost.work import STAGE_COUNTERS, count_work
from h3_engine.geometry import GRID, Window
from h3_engine.plan.conditions import ReferenceCondition
from h3_engine.plan.tasks import ClipTask
from h3_engine.planning.prompt_inputs import tokenize_prompt
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.events import TaskFinished
from h3_engine.settings import Precision
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.deferral import get_primary_transformer


class _Case(NamedTuple):
    width_in_tokens: int
    height_in_tokens: int
    num_frames: int
    steps: int
    sparse: bool
    num_prompt_words: int
    num_reference_frames: int  # 0 for no reference


_WARM_UP_CASE = _Case(8, 8, 56, 1, False, 5, 22)
_TIMED_CASES = (
    _Case(10, 8, 56, 4, False, 400, 0),
    _Case(20, 12, 124, 2, False, 10, 1),
    _Case(16, 16, 73, 1, False, 100, 56),
    _Case(30, 17, 124, 2, True, 30, 0),
    _Case(42, 24, 107, 1, False, 200, 1),
)
_MINIATURE_DOWNSCALE = 8  # of canvases and prompts, to about the sizes that it was trained on


def measure_rates(
    run_task: Callable[[ClipTask], Iterable[object]], checkpoint: Checkpoint, device: torch.device, precision: Precision
) -> Generator[str, None, Rates]:
    """Time each case with `run_task`, yield a log line for it, and return the fitted rates."""
    work_counts, stage_timings = [], []
    for seed, case in enumerate((_WARM_UP_CASE, *_TIMED_CASES)):
        task = _make_task(case, seed, checkpoint, precision)
        (finished,) = (event for event in run_task(task) if isinstance(event, TaskFinished))
        yield f"Calibrating: {task.seq_len:,} tokens, {case.steps} steps: {finished.stage_seconds}"
        if case is not _WARM_UP_CASE:
            work_counts.append(count_work(task.workload))
            stage_timings.append(finished.stage_seconds)
    unit_seconds: dict[str, float] = {}
    for stage, counters in STAGE_COUNTERS.items():
        counts = np.array([[work[counter] for counter in counters] for work in work_counts])
        seconds = np.array([timings[stage] for timings in stage_timings])
        unit_seconds |= zip(counters, fit_rates(counts, seconds), strict=True)
    return Rates(unit_seconds, get_sm_count(device))


def fit_rates(counts: np.ndarray, seconds: np.ndarray) -> list[float]:
    """Solve non-negative least squares for `counts` (cases, counters) by trying every subset of the counters."""
    num_counters = counts.shape[1]
    scale = counts.max(axis=0).clip(min=1)
    best_rates, min_error = np.zeros(num_counters), np.inf
    for subset_size in range(1, num_counters + 1):
        for columns in map(list, combinations(range(num_counters), subset_size)):
            rates = np.zeros(num_counters)
            rates[columns] = np.linalg.lstsq(counts[:, columns] / scale[columns], seconds)[0] / scale[columns]
            if rates.min() >= 0 and (error := np.linalg.norm(counts @ rates - seconds)) < min_error:
                best_rates, min_error = rates, float(error)
    return best_rates.tolist()


def _make_task(case: _Case, seed: int, checkpoint: Checkpoint, precision: Precision) -> ClipTask:
    downscale = _MINIATURE_DOWNSCALE if checkpoint.kind == "miniature" else 1
    width, height = case.width_in_tokens // downscale * GRID, case.height_in_tokens // downscale * GRID
    references = []
    if case.num_reference_frames:
        frames = np.random.default_rng(seed).integers(0, 256, (case.num_reference_frames, height, width, 3), np.uint8)
        references.append(ReferenceCondition(1, "image" if len(frames) == 1 else "video", frames, None))
    # Unseeded, so that the prompt cache never hits.
    prompt = " ".join(map(str, np.random.default_rng().integers(100, size=max(3, case.num_prompt_words // downscale))))
    sampling = SamplingParams("quality", case.steps, checkpoint.video_shift, checkpoint.audio_shift, case.sparse)
    return ClipTask(
        # One transformer serves every case, so that no weight transfer is timed. Both take the same time.
        mode="t2va" if get_primary_transformer(checkpoint) == "transformer" else "ref2va",
        width=width,
        height=height,
        seed=seed,
        sampling=sampling.apply_precision(precision),
        prompt_inputs=tokenize_prompt(prompt, references, checkpoint.processor),
        conditions=tuple(references),
        window=Window.from_length(case.num_frames),
    )
