"""Plans: a validated request, its output, and the tasks that generate it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from h3_engine.geometry import FPS
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.video import iter_frames
from h3_engine.plan.conditions import MASK_NAME, Condition, SoundtrackCondition
from h3_engine.plan.tasks import ClipTask, StreamTask, Task
from h3_engine.plan.workload import Mode, Workload
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.events import Latents
from h3_engine.schema.request import Request, StreamRequest


@dataclass(frozen=True)
class PassthroughVideo:
    """A video to extend or edit. The writer copies its frames outside `replaced_range` from the file to the mp4."""

    info: MediaInfo
    num_frames: int
    waveform: np.ndarray  # float32 (2, samples), for all of its frames
    replaced_range: range  # for an extension, empty and at the end
    label: str  # names it at the start of an error message
    copies_stream: bool = False  # whether the mp4 gets the file's video stream as it is, in place of any frames


@dataclass(frozen=True)
class Delivery:
    """How the mp4 differs from the generated video. None means that it does not."""

    size: tuple[int, int] | None = None
    num_frames: int | None = None
    music: np.ndarray | None = None  # float32 (2, samples) from the mp4's start, with its gain and fades applied


@dataclass(frozen=True)
class OutputSpec:
    """The video that a plan generates, once per variation, and its delivery as an mp4."""

    width: int
    height: int
    num_frames: int
    seed: int  # of the first variation; the others count up from it
    num_variations: int = 1
    passthrough: PassthroughVideo | None = None
    delivery: Delivery = field(default_factory=Delivery)

    @property
    def delivered_size(self) -> tuple[int, int]:
        return self.delivery.size or (self.width, self.height)

    @property
    def num_delivered_frames(self) -> int:
        return self.delivery.num_frames or self.num_frames


@dataclass(frozen=True)
class ShotSpec:
    """One shot of a storyboard, and its position in the film."""

    request: Request  # with the shared fields filled in
    transition: str
    start_frame: int
    num_frames: int
    task_range: range  # indices of the plan's tasks
    reference_labels: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class ShotCacheSpec:
    directory: Path
    model_digest: str
    max_bytes: int = 10 * 2**30
    max_age_seconds: float = math.inf


@dataclass(frozen=True, kw_only=True)
class PlanSummary:
    """What a request will produce and what that costs. It holds no model inputs and cannot be run."""

    request: Request | StreamRequest  # validated
    output: OutputSpec
    workloads: tuple[Workload, ...]  # one per task
    warnings: tuple[str, ...] = ()
    # What the prompt calls each reference. A video with audio has two labels, such as <Video 1> and <Audio 1>.
    reference_labels: tuple[tuple[str, ...], ...] = ()
    shots: tuple[ShotSpec, ...] = ()  # of a storyboard
    cached_task_indices: frozenset[int] = frozenset()  # those that the shot cache had when the request was planned

    @property
    def pending_workloads(self) -> list[Workload]:
        """The workloads that need the GPU, unless the shot cache changes before they run."""
        return [workload for index, workload in enumerate(self.workloads) if index not in self.cached_task_indices]

    @property
    def mode(self) -> Mode:
        return self.workloads[0].mode

    @property
    def transformer(self) -> str:
        return self.workloads[0].transformer

    @property
    def sampling(self) -> SamplingParams:
        return self.workloads[0].sampling

    @property
    def seq_len(self) -> int:
        """The longest packed sequence of any task."""
        return max(workload.seq_len for workload in self.workloads)

    @property
    def num_windows(self) -> int:
        return len(self.workloads) // self.output.num_variations

    @property
    def labeled_prompts(self) -> list[tuple[str, str]]:
        """(label for error messages, text) of every prompt in the request."""
        if self.shots:
            return [(f"The prompt of shot {number}", shot.request.prompt) for number, shot in enumerate(self.shots, 1)]
        if isinstance(self.request, StreamRequest):
            noun, later_prompts = "Prompt change", [change.prompt for change in self.request.prompt_changes]
        else:
            noun, later_prompts = "Window prompt", list(self.request.window_prompts)
        labeled = [(f"{noun} {number}", text) for number, text in enumerate(later_prompts, 1)]
        return [("The prompt", self.request.prompt), *labeled]


@dataclass(frozen=True, kw_only=True)
class Plan(PlanSummary):
    """A request with every file read and every choice made. Its tasks run in order."""

    workloads: tuple[Workload, ...] = field(init=False)
    tasks: tuple[Task, ...]
    shot_cache: ShotCacheSpec | None = None  # of a storyboard
    alias_names: tuple[str, ...] = ()  # of each task's entry in `shot_cache`

    def __post_init__(self) -> None:
        object.__setattr__(self, "workloads", tuple(task.workload for task in self.tasks))

    @property
    def conditions(self) -> list[Condition]:
        """The conditions of all tasks. One that several tasks share is listed once."""
        base_tasks = [task.base_task for task in self.tasks if isinstance(task, ClipTask) and task.base_task]
        conditions = (condition for task in (*base_tasks, *self.tasks) for condition in task.conditions)
        return list({id(condition): condition for condition in conditions}.values())

    @property
    def saved_latents(self) -> Latents | None:
        """The content of the latents file that the plan extends or upscales, if there is one."""
        if not isinstance(task := self.tasks[0], ClipTask):
            return None
        return task.saved_latents if task.upscale_source is None else task.upscale_source.latents

    @property
    def latents_hold_clip(self) -> bool:
        """False if the mp4 has frames or audio from an input file or a pixel head, or was changed on delivery."""
        is_changed = any(change is not None for change in vars(self.output.delivery).values())
        if self.shots or is_changed or self.sampling.decoder == "pixel_head":
            return False
        has_soundtrack = any(isinstance(condition, SoundtrackCondition) for condition in self.conditions)
        return self.output.passthrough is None and not has_soundtrack

    def iter_images(self, stride: int = 1) -> Iterator[tuple[str, np.ndarray]]:
        """Yield (label, uint8 RGB image) for every image that reaches the model or the mp4.

        Of a video, yield every `stride`-th frame and the last.
        """
        for condition in self.conditions:
            for name, image in condition.iter_images(stride):
                yield "The mask" if name == MASK_NAME else condition.label, image
        if video := self.output.passthrough:
            size, crop = (self.output.width, self.output.height), not video.copies_stream  # a copy is not cropped
            for start in (0, (video.num_frames - 1) / FPS):
                for frame in iter_frames(video.info, start, size, crop, stride):
                    yield video.label, np.ascontiguousarray(frame)


@dataclass(frozen=True, kw_only=True)
class ClipPlan(Plan):
    """One task per window, or one per variation."""

    request: Request
    tasks: tuple[ClipTask, ...]

    @property
    def resolved_request(self) -> Request:
        """The request, with the seed, preset and steps that each shot of its storyboard was planned with."""
        first_tasks = (self.tasks[spec.task_range.start] for spec in self.shots)
        shots = (
            replace(shot, seed=task.seed, preset=task.sampling.preset, steps=task.sampling.steps)
            for shot, task in zip(self.request.storyboard, first_tasks, strict=True)
        )
        return replace(self.request, storyboard=tuple(shots))


@dataclass(frozen=True, kw_only=True)
class StreamPlan(Plan):
    request: StreamRequest
    tasks: tuple[StreamTask]
    live_prompt_warnings: tuple[str, ...] = ()  # added to the report if a prompt is sent while the stream runs

    @property
    def task(self) -> StreamTask:
        return self.tasks[0]
