"""Takes a request through planning, the safety check, an executor and the mp4 writer, for every kind of client."""

import gc
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from h3_core import CancelledError, InputError, Model, Report, clip_paths
from h3_engine.media.fmp4 import Segment
from h3_engine.media.probe import probe_media
from h3_engine.output.shot_files import get_shot_file_names, write_shot_files
from h3_engine.pipeline.shot_cache import estimate_cached_tasks
from h3_engine.plan.plans import ClipPlan, Plan, PlanSummary, ShotCacheSpec, StreamPlan
from h3_engine.planning.planner import attach_shot_cache, make_shot_cache, plan_with_rewrite
from h3_engine.planning.stream import send_prompt
from h3_engine.prompting import Rewrite
from h3_engine.schema.request import Request, StreamRequest
from h3_engine.schema.resolution import parse_canvas
from h3_engine.schema.validators import validate_prompt
from h3_engine.utils.disk_cache import delete_entry
from h3_engine.utils.progress import remove_bar
from h3_studio.service.formatting import serialize_estimate, serialize_report
from h3_studio.service.job_manager import JobManager
from h3_studio.service.job_store import JobStore
from h3_studio.service.jobs import Clip, Job, JobEvent, StreamSegment, Waiting
from h3_studio.service.safety import SafetyChecker
from h3_studio.service.storage import FileStore, get_latents_path, make_storage_error
from h3_studio.workers.executor import Executor, JobContext, QuotaError


class GenerationService:
    """Methods take validated requests. The transport must have checked that their files are in `file_store`."""

    def __init__(self, model: Model, file_store: FileStore, executor: Executor) -> None:
        self.model, self.file_store, self.executor = model, file_store, executor
        model.engine.embedding_store = None  # users' prompts must not outlive their jobs
        self._safety_checker = SafetyChecker(model.settings)
        self._prompt_channels: dict[str, tuple[StreamPlan, Path]] = {}  # of running streams, by job id
        job_store = JobStore(file_store.database_path)
        queue_size = model.settings.queue_size
        self.jobs = JobManager(self._run_job, executor.max_concurrent_jobs, queue_size, file_store, job_store)

    def warm_up(self) -> None:
        """Plan a request before any client does: the imports and caches of the first one would stall all replies."""
        with ThreadPoolExecutor(1) as pool:  # like every request, since the main thread emulates CUDA on ZeroGPU
            pool.submit(lambda: self.estimate_plan(self.make_plan(Request("A warm-up.")))).exception()
        gc.freeze()  # a full collection of the libraries' objects also blocks every thread

    def get_status(self) -> str:
        """Return the model's status line without this machine's cache path."""
        return self.model.status().replace(str(self.model.settings.cache), "H3_CACHE")

    def make_plan(self, request: Request | StreamRequest) -> Plan:
        return self._relocate_shot_cache(self.model.plan(self._substitute_saved_latents(request)))

    def summarize_request(self, request: Request | StreamRequest) -> PlanSummary:
        """Return the workloads and warnings of `request` from file headers, without decoding its inputs."""
        summary = self.model.summarize(self._substitute_saved_latents(request))
        if not summary.shots:
            return summary
        return replace(summary, cached_task_indices=estimate_cached_tasks(self._make_shot_cache(), summary))

    def estimate_plan(self, plan: PlanSummary) -> dict[str, Any]:
        estimate = self.model.estimate(plan)
        result = serialize_estimate(plan, self.model.checkpoint, self.model.settings, estimate)
        return result | self.executor.estimate_quota(plan)

    def rewrite_prompts(self, request: Request | StreamRequest) -> tuple[Plan, Rewrite]:
        """Return the checked plan with rewritten prompts. Of a stream, only the first prompt is rewritten."""
        request = self._substitute_saved_latents(request)
        check_plan = self._safety_checker.check_plan
        plan, rewrite = plan_with_rewrite(
            request, self.model.checkpoint, self.model.settings, check_plan, weights_loaded=True
        )
        return self._relocate_shot_cache(plan), rewrite

    def send_prompt(self, job_id: str, prompt: str) -> None:
        """Replace the prompt of the running stream `job_id` from its next chunk."""
        if (stream := self._prompt_channels.get(job_id)) is None:
            raise InputError("No stream of yours is running; start one, and send the prompt once it has its turn.")
        plan, channel = stream
        self._safety_checker.check_prompt(validate_prompt(prompt))
        send_prompt(plan, self.model.checkpoint, prompt, channel)

    def _substitute_saved_latents(self, request: Request | StreamRequest) -> Request | StreamRequest:
        """If `request` extends or upscales an earlier result, use that result's latents, not its mp4."""
        if not isinstance(request, Request) or (video := request.source if request.upscale else request.extend) is None:
            return request
        video_path = Path(video)
        latents_path = self.file_store.find_latents(video_path)
        # The safety check refuses latents from before a restart, but can screen their mp4.
        if latents_path is None or not self._safety_checker.accepts_latents(latents_path):
            return request
        if request.canvas is not None and parse_canvas(request.canvas)[0] != probe_media(video_path).size:
            return request  # latents cannot be resized
        return replace(request, source=latents_path) if request.upscale else replace(request, extend=latents_path)

    def _relocate_shot_cache(self, plan: Plan) -> Plan:
        return attach_shot_cache(plan, self._make_shot_cache()) if isinstance(plan, ClipPlan) and plan.shots else plan

    def _make_shot_cache(self) -> ShotCacheSpec:
        """Cache shots in the file store, so that they expire as results do. No request can name a file that deep."""
        return replace(
            make_shot_cache(self.model.checkpoint, self.model.settings),
            directory=self.file_store.root / "shots" / "entries",
            max_bytes=self.model.settings.keep_mb * 2**20 // 2,
            max_age_seconds=self.file_store.keep_seconds,
        )

    def _run_job(self, job: Job) -> Iterator[JobEvent]:
        yield Waiting("planning")
        if job.spec.rewrite_prompt:
            plan, rewrite = self.rewrite_prompts(job.spec.request)
            rewritten_by: str | None = rewrite.by
        else:
            plan = self.make_plan(job.spec.request)
            rewritten_by = job.spec.rewritten_by
            self._safety_checker.check_plan(plan)
        if job.cancel_event.is_set():
            raise CancelledError("The job was cancelled before it used the GPU.")
        try:
            job.output_directory.mkdir()
        except OSError as error:
            raise make_storage_error(error) from None
        yield Waiting("gpu")
        with self._open_journal(job, plan, rewritten_by) as journal_directory:
            context = JobContext(job.cancel_event, journal_directory, partial(_add_weights_event, job))
            if isinstance(plan, StreamPlan):
                yield from self._run_stream(job, plan, context, rewritten_by)
            else:
                assert isinstance(plan, ClipPlan)
                yield from self._run_clips(job, plan, context, rewritten_by)

    @contextmanager
    def _open_journal(self, job: Job, plan: Plan, rewritten_by: str | None) -> Iterator[Path]:
        """Yield the directory for finished tasks. Keep it only if a booking is refused, for the job's continuation."""
        with self.file_store.pin_new_entry(job.spec.client_id, "result") as new_directory:
            directory = job.spec.journal_directory or new_directory
            try:
                yield directory
            except QuotaError:
                # With the seed and the rewritten prompts, the request gives the same plan again.
                request = plan.request if plan.shots else replace(plan.request, seed=plan.output.seed)
                job.continuation_spec = replace(
                    job.spec,
                    request=request,
                    rewrite_prompt=False,
                    rewritten_by=rewritten_by,
                    idempotency_key=f"continue-{job.id}",
                    journal_directory=directory,
                )
                raise
            finally:
                if job.continuation_spec is None:
                    delete_entry(directory)

    def _run_clips(self, job: Job, plan: ClipPlan, context: JobContext, rewritten_by: str | None) -> Iterator[JobEvent]:
        output_path = job.output_directory / f"h3-{plan.output.seed}.mp4"
        variation_paths = iter(clip_paths(plan, output_path))
        latents_path = get_latents_path(output_path) if plan.latents_hold_clip else None
        if latents_path:
            latents_path.parent.mkdir()
        task_events = self.executor.run_plan(plan, job.spec.previews, job=context)
        with closing(write_shot_files(plan, task_events, job.output_directory)) as events:
            for event in self.model.write(plan, events, output_path, latents_path, cancel_event=job.cancel_event):
                if isinstance(event, Report):
                    clip_path = next(variation_paths)
                    if (saved_path := get_latents_path(clip_path)).exists():
                        self._safety_checker.trust_latents(saved_path)
                    self.file_store.index_result(clip_path)
                    shots = tuple(shot | get_shot_file_names(number) for number, shot in enumerate(event.shots, 1))
                    report = serialize_report(replace(event, shots=shots), plan, rewritten_by)
                    yield Clip(clip_path, report, plan.request.prompt)
                else:
                    yield event

    def _run_stream(
        self, job: Job, plan: StreamPlan, context: JobContext, rewritten_by: str | None
    ) -> Iterator[JobEvent]:
        directory = job.output_directory
        output_path, segment_directory = directory / f"h3-live-{plan.output.seed}.mp4", directory / "segments"
        with (
            self._open_prompt_channel(job, plan) as channel,
            closing(self.executor.run_plan(plan, prompt_channel=channel, job=context)) as events,
        ):
            outputs = self.model.write_stream(
                plan, events, output_path, segment_directory, cancel_event=job.cancel_event
            )
            for event in outputs:
                if isinstance(event, Report):
                    yield Clip(output_path, serialize_report(event, plan, rewritten_by), plan.request.prompt)
                elif isinstance(event, Segment):
                    yield StreamSegment(event, plan.output.num_frames, output_path)
                else:
                    yield event

    @contextmanager
    def _open_prompt_channel(self, job: Job, plan: StreamPlan) -> Iterator[Path | None]:
        if not job.spec.accepts_prompts:
            yield None
            return
        # Not in the output directory, whose files are served.
        with tempfile.TemporaryDirectory(prefix="h3-prompts-") as directory:
            channel = Path(directory, "prompt")
            self._prompt_channels[job.id] = plan, channel
            try:
                yield channel
            finally:
                del self._prompt_channels[job.id]


def _add_weights_event(job: Job, line: str) -> None:
    job.add_event(Waiting("weights", message=remove_bar(line)))
