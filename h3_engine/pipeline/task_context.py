"""What a task receives besides its own inputs. All of it pickles, since each task may run in another process."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor

from h3_engine.plan.tasks import Task
from h3_engine.sampling.latent_state import ConditionLatents
from h3_engine.schema.events import Event, Latents
from h3_engine.weights.addons import Addon

TaskKind = Literal["window", "variation"]


@dataclass(frozen=True)
class ContinuationState:
    """What a task passes to the next one, on the CPU. A task yields it, and `run_plan` consumes it."""

    prompt_embeddings: dict[str, Tensor] = field(default_factory=dict)  # by `compute_prompt_digest`
    condition_latents: dict[str, ConditionLatents] = field(default_factory=dict)  # by `Condition.name`
    previous_latents: Latents | None = None  # of the window that the next task continues
    latent_rgb_factors: np.ndarray | None = None  # for previews
    tail_frames: Tensor | None = None  # the last RGB frames of the previous window; see `composite.WindowBlender`

    def drop_conditions(self) -> "ContinuationState":
        """For a storyboard: references have the same names in every shot, but may differ in length or content."""
        return replace(self, condition_latents={})


@dataclass(frozen=True)
class TaskContext:
    """Per-task inputs that are set at dispatch."""

    continuation: ContinuationState = field(default_factory=ContinuationState)
    previews: bool = False
    next_task_kind: TaskKind | None = None  # None for a plan's last task
    prompt_channel: Path | None = None  # of a stream; see the module `prompt_channel`
    preview_decoder: Addon | None = None  # without it, previews use `latent_rgb_factors`
    task_index: int = 0  # in the plan, for a `TaskRunner` that caches or books tasks


TaskEvent = Event | ContinuationState
TaskRunner = Callable[[Task, TaskContext], Generator[TaskEvent, None, None]]
