"""Runs a plan's tasks in order, wherever each one executes, and passes each task's state to the next."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from h3_engine.pipeline.engine import Engine
from h3_engine.pipeline.shot_assembly import assemble_shots
from h3_engine.pipeline.shot_cache import run_cached_task
from h3_engine.pipeline.task_context import ContinuationState, TaskContext, TaskKind, TaskRunner
from h3_engine.plan.plans import ClipPlan, Plan
from h3_engine.schema.events import Event, Progress, TaskFinished


def run_plan(
    engine: Engine, plan: Plan, run_task: TaskRunner, previews: bool = False, prompt_channel: Path | None = None
) -> Generator[Event, None, None]:
    """Yield the events of all tasks. Only `run_task` uses the GPU; `engine` keeps state for later plans."""
    if plan.shot_cache is not None:
        run_task = partial(run_cached_task, engine, plan, run_task)
    events = _run_tasks(engine, plan, run_task, previews, prompt_channel)
    return assemble_shots(plan, events) if isinstance(plan, ClipPlan) and plan.shots else events


def _run_tasks(
    engine: Engine, plan: Plan, run_task: TaskRunner, previews: bool, prompt_channel: Path | None
) -> Generator[Event, None, None]:
    continuation = ContinuationState(latent_rgb_factors=engine.latent_rgb_factors)
    num_tasks = len(plan.tasks)
    preview_decoder = engine.get_preview_decoder() if previews and isinstance(plan, ClipPlan) else None
    task_kind: TaskKind = "variation" if plan.output.num_variations > 1 else "window"
    for index, task in enumerate(plan.tasks):
        next_task_kind = task_kind if index + 1 < num_tasks else None
        context = TaskContext(continuation, previews, next_task_kind, prompt_channel, preview_decoder, index)
        finished = None
        with closing(run_task(task, context)) as events:
            for event in events:
                match event:
                    case ContinuationState():
                        continuation, engine.latent_rgb_factors = event, event.latent_rgb_factors
                    case TaskFinished():
                        finished = event  # delayed until the GPU is released, since the consumer may be slow
                    case Progress():
                        yield replace(event, part=index + 1, parts=num_tasks)
                    case _:
                        yield event
        if finished is None:
            return
        engine.has_finished_run |= not finished.cached
        yield finished
