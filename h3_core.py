"""The Python API: load a checkpoint, generate clips, stream.

    model = h3_core.load()
    report = model.generate(h3_core.Request("A red fox trots through fresh snow."), "fox.mp4")

A request has three phases, so that a server can run the second elsewhere: `Model.plan` on the CPU, `Model.run` on the
GPU, and `Model.write` on the CPU again.

    plan = model.plan(request)
    paths = iter(h3_core.clip_paths(plan, "fox.mp4"))  # one per variation: fox.mp4, fox-2.mp4, ...
    for event in model.write(plan, model.run(plan, previews=True), "fox.mp4", "fox.safetensors"):
        if isinstance(event, h3_core.Progress):
            print(event.part, event.parts, event.stage, event.done, event.total)  # event.preview: None or frames
        else:
            print(next(paths), event.seed)  # a Report, as soon as its mp4 is written

To extend a result, pass its saved latents as `Request.extend` if `plan.latents_hold_clip`, and otherwise its mp4.

A stream has the same phases, with `Model.write_stream` as the last. `Model.stream` runs all three:

    with model.stream(h3_core.StreamRequest("A walk through a market.", duration=60), "walk.mp4") as live:
        for segment in live:
            print(segment.path)  # an mp4 of 17 frames; `live.change_prompt(text)` and `break` work here
    print(live.report)
"""

import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, overload

import torch

import h3_aoti
from h3_engine.compilation.autotune import get_tuned_config, prepare_block
from h3_engine.compilation.stack_specs import (
    TRANSFORMER_STACK,
    get_static_length,
    make_stack_specs,
    make_transformer_spec,
)
from h3_engine.compilation.workers import get_max_build_workers
from h3_engine.cost.calibration import measure_rates
from h3_engine.cost.estimator import Estimate, estimate_seconds
from h3_engine.cost.rates import Rates, load_rates, save_rates
from h3_engine.errors import CheckpointError, GenerationError, H3Error, InputError
from h3_engine.kernels.backend import select_backend
from h3_engine.kernels.linear_methods import check_precision_supported
from h3_engine.media.fmp4 import Segment
from h3_engine.model.addons import has_released_vae
from h3_engine.model.registry import TRANSFORMER_NAMES, set_backend
from h3_engine.output.arrays import ClipArrays, collect_arrays
from h3_engine.output.clip_writer import write_clips
from h3_engine.output.interruption import CancelledError
from h3_engine.output.paths import check_output_paths
from h3_engine.output.report import TEST_MODEL_NOTICES, Report
from h3_engine.output.stream_session import Live
from h3_engine.output.stream_writer import write_stream
from h3_engine.pipeline.approximations import list_approximations
from h3_engine.pipeline.clip import run_clip_task
from h3_engine.pipeline.diffusers_transformer import install_transformer
from h3_engine.pipeline.embedding_store import open_embedding_store
from h3_engine.pipeline.engine import Engine
from h3_engine.pipeline.runner import run_plan
from h3_engine.pipeline.stream import run_stream_task
from h3_engine.pipeline.task_context import TaskContext, TaskEvent, TaskRunner
from h3_engine.plan.plans import ClipPlan, Plan, PlanSummary, StreamPlan
from h3_engine.plan.tasks import ClipTask, Task
from h3_engine.plan.workload import Workload
from h3_engine.planning.addons import prepare_preview_decoder
from h3_engine.planning.planner import plan_request, summarize_request
from h3_engine.planning.presets import get_required_folds
from h3_engine.schema.events import Event, Latents, Progress, TaskFinished
from h3_engine.schema.request import Keyframe, Lora, PromptChange, Reference, Request, Shot, StreamRequest
from h3_engine.schema.serialization import get_variation_paths, read_storyboard
from h3_engine.schema.storyboard_file import save_storyboard
from h3_engine.schema.validators import make_value_error, validate_path
from h3_engine.settings import Settings, read_settings
from h3_engine.utils.progress import ProgressCallback, print_status
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.conversion.loaded_model import check_convertible, convert_loaded_transformer
from h3_engine.weights.deferral import get_deferred_components
from h3_engine.weights.load import load_weights
from h3_engine.weights.lora_folds import get_preset_fold_requests
from h3_engine.weights.source import open_checkpoint

__all__ = [
    "CancelledError",
    "CheckpointError",
    "ClipArrays",
    "GenerationError",
    "H3Error",
    "InputError",
    "Keyframe",
    "Latents",
    "Live",
    "Lora",
    "Model",
    "Plan",
    "Progress",
    "PromptChange",
    "Reference",
    "Report",
    "Request",
    "Segment",
    "Settings",
    "Shot",
    "StreamRequest",
    "accelerate_pipeline",
    "build_package",
    "check_outputs",
    "clip_paths",
    "estimate",
    "load",
    "open_checkpoint",
    "plan",
    "read_settings",
    "read_storyboard",
    "save_storyboard",
]

_CHUNKED_BLOCKS_FALLBACK = h3_aoti.Fallback(TRANSFORMER_STACK, "its blocks ran in chunks to fit the GPU's memory")
_SEQUENCE_PARALLEL_WARNING = (
    "The transformer's blocks ran uncompiled: a package cannot hold the exchange between ranks."
)

# These need no weights and no GPU.
plan = plan_request
check_outputs = check_output_paths


def estimate(plan: PlanSummary, checkpoint: Checkpoint, settings: Settings) -> Estimate:
    """Estimate a plan's GPU seconds without weights or a GPU. `Model.estimate` also knows the loaded package."""
    compiled = load_rates(checkpoint, settings, compiled=True) is not None
    return estimate_seconds(plan.pending_workloads, checkpoint, settings, compiled)


def clip_paths(plan: PlanSummary, output: Path | str) -> list[Path]:
    """Return each variation's path: fox.mp4, fox-2.mp4, fox-3.mp4. Latents files are numbered the same way."""
    return get_variation_paths(Path(output), plan.output.num_variations)


@dataclass(frozen=True)
class Model:
    """A loaded checkpoint; see `load`."""

    settings: Settings
    checkpoint: Checkpoint
    engine: Engine
    stacks: list[h3_aoti.Stack]

    # Whole requests

    def generate(self, request: Request, output: Path | str, latents: Path | str | None = None) -> Report:
        """Write the clip to `output` and return its report. For further variations' reports, use `generate_all`."""
        return self.generate_all(request, output, latents)[0]

    def generate_all(self, request: Request, output: Path | str, latents: Path | str | None = None) -> list[Report]:
        """Write every variation, and return their reports in the order of `clip_paths`."""
        plan = self.plan(request)
        return [event for event in self.write(plan, self.run(plan), output, latents) if isinstance(event, Report)]

    def generate_arrays(self, request: Request) -> ClipArrays:
        """Return the clip's frames, audio and report, without encoding an mp4."""
        plan = self.plan(request)
        if not isinstance(plan, ClipPlan):
            raise InputError("request is a StreamRequest; use stream.", param="request")
        if plan.output.num_variations > 1:
            raise InputError(
                "generate_arrays returns one clip; remove variations, and call it per seed.", param="variations"
            )
        with closing(self.run(plan)) as events:
            return collect_arrays(plan, events, self.checkpoint, self.settings.quant)

    @contextmanager
    def stream(self, request: StreamRequest, output: Path | str, segments: Path | str | None = None) -> Iterator[Live]:
        """Yield a running stream. However the block exits, `output` holds what was generated.

        Segments are deleted on exit, unless `segments` names a directory for them.
        """
        plan, cancel_event = self.plan(request), threading.Event()
        with tempfile.TemporaryDirectory(prefix="h3-stream-") as temp_directory:
            channel = Path(temp_directory, "prompt")
            with closing(self.run(plan, prompt_channel=channel)) as events:
                written = self.write_stream(plan, events, output, segments or temp_directory, cancel_event=cancel_event)
                live = Live(plan, self.checkpoint, channel, cancel_event, written)
                try:
                    yield live
                finally:
                    live.stop()

    # Phase 1: plan, on the CPU

    @overload
    def plan(self, request: Request) -> ClipPlan: ...
    @overload
    def plan(self, request: StreamRequest) -> StreamPlan: ...
    def plan(self, request: Request | StreamRequest) -> Plan:
        """Validate `request` and read its files, on the CPU."""
        return plan_request(request, self.checkpoint, self.settings, weights_loaded=True)

    def summarize(self, request: Request | StreamRequest) -> PlanSummary:
        """Validate `request` from its files' headers alone. The result is enough for `estimate`."""
        return summarize_request(request, self.checkpoint, self.settings, weights_loaded=True)

    def estimate(self, plan: PlanSummary) -> Estimate:
        """Estimate the GPU seconds of all of the plan's tasks."""
        return self.estimate_workloads(plan.pending_workloads)

    def estimate_workloads(self, workloads: Sequence[Workload]) -> Estimate:
        """Estimate with this machine's measured rates, else with the package's, else with conservative defaults."""
        package = self.package
        return estimate_seconds(
            workloads,
            self.checkpoint,
            self.settings,
            package.patched,
            package_rates=package.manifest["notes"].get("rates") if package.manifest else None,
            must_compile=not package.patched and not self.engine.has_finished_run,
            fixed_length=package.fixed_length(),
            read_bytes_per_second=self.engine.read_bytes_per_second,
        )

    # Phase 2: run, on the GPU

    def run(
        self,
        plan: Plan,
        previews: bool = False,
        *,
        run_task: TaskRunner | None = None,
        prompt_channel: Path | None = None,
    ) -> Generator[Event, None, None]:
        """Run the plan's tasks in order, yielding their events. Closing the generator stops it within one step.

        A server passes its own `run_task` to execute each task elsewhere.
        """
        return run_plan(self.engine, plan, run_task or self.run_task, previews, prompt_channel)

    def run_task(self, task: Task, context: TaskContext) -> Generator[TaskEvent, None, None]:
        """Run one task in this process."""
        engine, package = self.engine, self.package
        self._tune_kernels()
        self.prepare_weights(task)
        engine.lora_manager.free_packed_loras(unless_equal_to=task.sampling.loras)  # planning counts only the task's
        engine.fixed_length, initial_calls = package.fixed_length(), package.mark()
        events = (
            run_clip_task(engine, task, context)
            if isinstance(task, ClipTask)
            else run_stream_task(engine, task, context)
        )
        with closing(events):
            for event in events:
                yield self._add_package_usage(event, initial_calls) if isinstance(event, TaskFinished) else event

    def prepare_weights(self, task: Task, progress: ProgressCallback | None = None) -> None:
        """Convert the weights that `task` needs and the start deferred. `progress` may raise, which stops it."""
        folds = get_preset_fold_requests(task.sampling.loras)
        self.engine.weights.prepare_component(task.transformer, folds, progress)

    def _tune_kernels(self) -> None:
        """Choose the launch configuration of uncompiled blocks, once. `load` cannot: on ZeroGPU it has no GPU."""
        engine = self.engine
        if not (engine.is_tuned or self.package.patched or self.checkpoint.kind == "miniature"):
            if config := get_tuned_config(self.stacks[0], engine.device, self.settings.cache):
                engine.set_kernel_config(config)
            engine.is_tuned = True

    def _add_package_usage(self, finished: TaskFinished, initial_calls: h3_aoti.CallCounts) -> TaskFinished:
        """Set `compiled`, and warn of each reason why a patched block has run uncompiled since `initial_calls`."""
        package = self.package
        warnings = list(finished.warnings)
        if finished.used_chunked_blocks:  # they bypass the package, which therefore cannot count them
            package.calls.uncompiled[_CHUNKED_BLOCKS_FALLBACK] += 1
        if package.patched:
            for stack_name, reason in (package.calls - initial_calls).uncompiled:
                is_sharded = self.engine.sequence_parallel and stack_name == TRANSFORMER_STACK
                warnings.append(
                    _SEQUENCE_PARALLEL_WARNING if is_sharded else f"Ran uncompiled ({stack_name}: {reason})."
                )
        return replace(finished, compiled=package.usage(initial_calls).compiled, warnings=tuple(warnings))

    # Phase 3: write, on the CPU

    def write(
        self,
        plan: Plan,
        events: Iterable[Event],
        output: Path | str,
        latents: Path | str | None = None,
        *,
        cancel_event: threading.Event | None = None,
    ) -> Generator[Progress | Report, None, None]:
        """Encode `events` into one mp4 per variation as they arrive. Yield progress and each clip's Report.

        If a later window fails, keep the finished ones, yield a Report whose `complete` is false, and then raise. To
        cancel, set `cancel_event` and keep iterating: the same happens, and the error is CancelledError.
        """
        if not isinstance(plan, ClipPlan):
            raise InputError("plan is that of a stream; use write_stream.")
        output_path = validate_path("output", output)
        latents_path = None if latents is None else validate_path("latents", latents)
        return write_clips(plan, events, output_path, latents_path, self.checkpoint, self.settings.quant, cancel_event)

    def write_stream(
        self,
        plan: Plan,
        events: Iterable[Event],
        output: Path | str,
        segments: Path | str | None = None,
        *,
        cancel_event: threading.Event | None = None,
    ) -> Generator[Progress | Segment | Report, None, None]:
        """Like `write`, and also yield each Segment once its file is in the directory `segments`."""
        if not isinstance(plan, StreamPlan):
            raise InputError("plan is that of a clip; use write.")
        directory = None if segments is None else validate_path("segments", segments)
        precision = self.settings.quant
        approximations = list_approximations(plan.task, precision, self.engine.backend)
        finished = TaskFinished({}, approximations, compiled=self.package.patched)
        return write_stream(
            plan, events, validate_path("output", output), directory, self.checkpoint, precision, finished, cancel_event
        )

    # The compiled package

    def status(self) -> str:
        description = f"{self.checkpoint.name} at {self.settings.quant} on {self.settings.device}."
        notice = TEST_MODEL_NOTICES.get(self.checkpoint.kind)
        return " ".join(filter(None, [description, notice, self.package.status()]))

    @property
    def package(self) -> h3_aoti.State:
        return h3_aoti.state(self.stacks)

    @property
    def package_key(self) -> str:
        return h3_aoti.artifact_key(self.settings.package_variant)

    @property
    def packages_directory(self) -> Path:
        """The local package repo, which `build_package` writes. It is used when H3_AOTI_REPO is not set."""
        return self.settings.packages_directory

    @property
    def package_dir(self) -> Path:
        return self.packages_directory / self.package_key / "package"

    def use_package(self) -> bool:
        """Load this machine's compiled package, if there is a valid one, without touching the GPU."""
        return h3_aoti.maybe_load(self.stacks, self.settings.package_variant, self.packages_directory)

    def calibrate(self) -> Generator[str, None, Rates]:
        """Time a few requests on this machine and save the rates for `estimate`. Yield log lines."""
        engine = self.engine
        store, engine.embedding_store = engine.embedding_store, None  # the text encoder is timed too
        try:
            run_task = partial(self.run_task, context=TaskContext())
            rates = yield from measure_rates(run_task, self.checkpoint, engine.device, engine.precision)
        finally:
            engine.embedding_store = store
        save_rates(rates, self.checkpoint, self.settings, self.package.patched)
        return rates


def load(
    settings: Settings | None = None,
    *,
    checkpoint: Checkpoint | None = None,
    compiled: bool = True,
    progress: Callable[[str], None] | None = None,
) -> Model:
    """Map the weights into host memory, converting them on first use. A run copies them to the GPU on demand.

    `progress` receives the lines of a download or a conversion. They go to stderr by default, except the miniature's.
    """
    settings = settings or read_settings()
    _check_settings(settings)
    device, precision = torch.device(settings.device), settings.quant
    checkpoint = checkpoint or open_checkpoint(settings)
    if progress is None and checkpoint.kind != "miniature":
        progress = print_status
    static_length = get_static_length(h3_aoti.get_shape())
    backend = select_backend(device, masks_padding=static_length is not None)
    deferred = get_deferred_components(checkpoint, settings)
    folds = get_required_folds(checkpoint, settings, deferred)
    weights = load_weights(checkpoint, settings, progress, folds, backend, deferred)
    components = dict(weights.components)
    if has_released_vae(checkpoint.configs):  # their blocks are patched now, and get their weights at first use
        components |= {
            "light_decoder": weights.get_addon("light_decoder"),
            "pixel_head": weights.get_addon("pixel_head"),
        }
    specs = make_stack_specs(components, precision, device.type == "cuda", static_length)
    stacks = [h3_aoti.Stack(**vars(spec)) for spec in specs]
    get_preview_decoder = cache(partial(prepare_preview_decoder, checkpoint, settings))
    engine = Engine(weights, device, precision, backend, get_preview_decoder=get_preview_decoder)
    engine.embedding_store = open_embedding_store(checkpoint, settings, weights.store)
    model = Model(settings, checkpoint, engine, stacks)
    if compiled:
        model.use_package()
    return model


def _check_settings(settings: Settings) -> None:
    """Raise for invalid settings before a conversion, which may take an hour."""
    h3_aoti.check_settings()
    if torch.device(settings.device).type == "cuda":
        check_precision_supported(settings.quant, torch.cuda.get_device_capability())


def accelerate_pipeline[PipelineT](pipe: PipelineT, settings: Settings | None = None) -> PipelineT:
    """Convert the loaded transformers of diffusers' MiniMax-H3 pipeline to ours, in place, and return the pipeline.

    They get the precision H3_QUANT and this machine's compiled package, if there is one. Active LoRAs are merged.
    """
    settings = settings or read_settings()
    _check_settings(settings)
    device, precision = torch.device(settings.device), settings.quant
    names = [name for name in TRANSFORMER_NAMES if getattr(pipe, name, None) is not None]
    if not names:
        hint = "give diffusers' MiniMax-H3 pipeline, after its load_components()"
        raise make_value_error("pipe", pipe, hint, "pipe")
    upstreams: dict[Any, str] = {getattr(pipe, name): name for name in names}  # one model may serve as both
    for upstream, name in upstreams.items():
        check_convertible(name, upstream)
    backend: Any = select_backend(device)
    compute_device = None if settings.is_space else device  # ZeroGPU has no GPU at startup

    def accelerate_transformer(upstream: Any) -> None:
        model = convert_loaded_transformer(upstream, precision, backend, compute_device)
        stacks = [h3_aoti.Stack(**vars(make_transformer_spec([model], precision, device.type == "cuda")))]

        @cache
        def tune_kernels() -> None:
            if not h3_aoti.state(stacks).patched and (config := get_tuned_config(stacks[0], device, settings.cache)):
                set_backend(model, replace(backend, config=config))

        install_transformer(upstream, model, device.type, tune_kernels)
        h3_aoti.maybe_load(stacks, settings.package_variant, settings.packages_directory)

    for upstream in upstreams:
        accelerate_transformer(upstream)
    return pipe


def build_package(model: Model, force: bool = False) -> Iterator[str]:
    """Build the stale stacks (all with `force`) at `model.package_dir`, load them and calibrate. Yield log lines."""
    model.engine.weights.evict()
    yield from h3_aoti.build(
        model.stacks,
        model.package_dir.parent,
        model.engine.device,
        reuse=not force,
        prepare=prepare_block,
        max_workers=get_max_build_workers(),
    )
    h3_aoti.patch_blocks(model.stacks, model.package_dir, model.package_key)
    rates = yield from model.calibrate()
    h3_aoti.add_notes(model.package_dir, {"rates": asdict(rates)})
