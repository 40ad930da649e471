"""The summary of a finished request. `dataclasses.asdict` gives the JSON of `--json` and of the API."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from h3_engine.geometry import FPS
from h3_engine.lora.targets import get_layer_group
from h3_engine.lora.types import ActiveLora, LoraSet
from h3_engine.plan.plans import PlanSummary
from h3_engine.schema.events import TaskFinished
from h3_engine.settings import Precision
from h3_engine.weights.checkpoint import Checkpoint

TEST_MODEL_NOTICES = {  # by `Checkpoint.kind`
    "miniature": "This is the miniature, a small stand-in, not MiniMax-H3.",
    "random": "These are random weights for timing, not MiniMax-H3.",
}


@dataclass(frozen=True)
class Report:
    model: str
    task: str
    width: int
    height: int
    frames: int
    rows: int  # the length of the longest packed sequence
    steps: int
    seed: int
    preset: str
    quant: str
    compiled: bool
    seconds: float  # from the start of the run to the finished mp4
    stage_seconds: dict[str, float]
    approximations: tuple[str, ...]
    labels: tuple[tuple[str, ...], ...]  # how the prompt refers to each reference
    loras: tuple[dict[str, object], ...]
    warnings: tuple[str, ...]
    windows: int = 1  # the number of windows in the mp4
    complete: bool = True  # false if the run failed or was cancelled, and the mp4 holds only what had finished
    shots: tuple[dict[str, object], ...] = ()  # of a storyboard; see `describe_shots`


def make_report(
    plan: PlanSummary,
    checkpoint: Checkpoint,
    precision: Precision,
    finished: TaskFinished | None = None,
    seconds: float = 0.0,
) -> Report:
    """Return the report of a run or, without `finished`, the fields that are known before it."""
    finished = finished or TaskFinished({}, ())
    notices = (TEST_MODEL_NOTICES[checkpoint.kind],) if checkpoint.kind in TEST_MODEL_NOTICES else ()
    passthrough = plan.output.passthrough
    width, height = passthrough.info.size if passthrough and passthrough.copies_stream else plan.output.delivered_size
    return Report(
        model=checkpoint.name,
        task=plan.mode,
        width=width,
        height=height,
        frames=plan.output.num_delivered_frames,
        rows=plan.seq_len,
        steps=plan.sampling.steps,
        seed=plan.output.seed,
        preset=plan.sampling.preset,
        quant=precision.value,
        compiled=finished.compiled,
        seconds=round(seconds, 2),
        stage_seconds=finished.stage_seconds,
        approximations=finished.approximations,
        labels=plan.reference_labels,
        loras=describe_loras(plan.sampling.loras),
        warnings=notices + plan.warnings + finished.warnings,
        windows=plan.num_windows,
        shots=describe_shots(plan, plan.cached_task_indices, plan.num_windows),
    )


def describe_shots(
    plan: PlanSummary, cached_task_indices: Collection[int], num_tasks: int
) -> tuple[dict[str, object], ...]:
    """Return the seed, the times in seconds and the cache status of each shot within the first `num_tasks` tasks."""
    return tuple(
        {
            "seed": shot.request.seed,
            "start": round(shot.start_frame / FPS, 3),
            "seconds": round(shot.num_frames / FPS, 3),
            "transition": shot.transition,
            "cached": all(index in cached_task_indices for index in shot.task_range),
        }
        for shot in plan.shots
        if shot.task_range.stop <= num_tasks
    )


def describe_loras(lora_set: LoraSet | None) -> tuple[dict[str, object], ...]:
    """Return each LoRA's origin, and the rank and scale at which it applies to each group of layers."""
    return () if lora_set is None else tuple(map(_describe_lora, lora_set.loras))


def _describe_lora(lora: ActiveLora) -> dict[str, object]:
    linear_counts = Counter(
        (get_layer_group(target.name), len(target.rank_range), target.scale * lora.strength)
        for target in lora.adapter.targets
    )
    return {
        "name": lora.name,
        "sha256": lora.adapter.sha256,
        "preset": lora.preset,
        "strength": lora.strength,
        "audio_strength": lora.strengths[1],
        "layout": lora.adapter.layout,
        "alpha": lora.adapter.alpha_origin,
        "bound": [
            {"to": group, "linears": count, "rank": rank, "scale": scale}
            for (group, rank, scale), count in sorted(linear_counts.items())
        ],
    }
