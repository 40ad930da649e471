"""The public endpoints: /generate, /estimate, /rewrite, /status, /stream, /job, /cancel_job and /continue_job."""

import asyncio
import mimetypes
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from h3_engine.errors import H3Error
from h3_engine.prompting import prompt_notes
from h3_engine.schema.events import Progress
from h3_engine.settings import Settings
from h3_studio.api.clients import get_current_client_id
from h3_studio.api.gradio_compat import raise_as_gradio_error, set_endpoint_signature
from h3_studio.api.gradio_queue import JobEvents
from h3_studio.api.gradio_schema import CLIP_API, STREAM_API, parse_upsample
from h3_studio.api.queues import ESTIMATE_QUEUE, FOLLOW_QUEUE, REWRITE_QUEUE, SUBMIT_QUEUE
from h3_studio.api.uploads import get_file_url
from h3_studio.service.formatting import serialize_rewrite
from h3_studio.service.generation import GenerationService
from h3_studio.service.job_manager import JobManager
from h3_studio.service.jobs import Job, JobEvent, JobSpec, StreamSegment, Waiting

ClipOutput = tuple[gr.FileData, dict, str]  # the mp4, the report and the prompt

_STAGES_BY_REASON = {"queue": "queued", "planning": "planning", "gpu": "waiting_for_gpu", "weights": "loading"}


def add_endpoints(service: GenerationService, job_events: JobEvents) -> None:
    """Register the endpoints in the current `gr.Blocks`. A handler's name and docstring are its MCP tool's."""
    _add_clip_endpoints(service, job_events)
    _add_stream_endpoint(service, job_events)
    _add_job_endpoints(service.jobs, job_events)


def _add_clip_endpoints(service: GenerationService, job_events: JobEvents) -> None:
    parse_spec = partial(_parse_clip_spec, service.model.settings)

    async def generate(*values: Any) -> AsyncIterator[ClipOutput]:
        """Generates a video with audio from a prompt, keyframes or references. Returns the mp4, report and prompt."""
        job = await _submit_job(service.jobs, job_events, partial(parse_spec, values))
        async for output in _iter_clip_outputs(job, job_events):
            yield output

    def estimate(*values: Any) -> dict[str, Any]:
        """Validates the arguments of generate, and returns the output's size and the time to make it. Uses no GPU."""
        with raise_as_gradio_error():
            return service.estimate_plan(service.summarize_request(parse_spec(values).request))

    def rewrite(*values: Any) -> dict[str, Any]:
        """Rewrites a free-form prompt into the format that H3 was trained on, for the given inputs. Uses no GPU."""
        with raise_as_gradio_error():
            plan, result = service.rewrite_prompts(parse_spec(values).request)
        return serialize_rewrite(result) | {"prompt_notes": prompt_notes(plan), "warnings": result.warnings}

    def status() -> str:
        """Returns the loaded model, its precision, and whether its blocks are compiled."""
        return service.get_status()

    gr.api(set_endpoint_signature(generate, CLIP_API, ClipOutput), api_name="generate", **SUBMIT_QUEUE)
    gr.api(set_endpoint_signature(estimate, CLIP_API, dict), api_name="estimate", **ESTIMATE_QUEUE)
    gr.api(set_endpoint_signature(rewrite, CLIP_API, dict), api_name="rewrite", **REWRITE_QUEUE)
    gr.api(status, api_name="status", queue=False)


def _add_stream_endpoint(service: GenerationService, job_events: JobEvents) -> None:
    async def stream(*values: Any) -> AsyncIterator[tuple[Any, dict[str, Any]]]:
        """Streams a video with audio. Yields each segment with its times, then the mp4 and report."""
        job = await _submit_job(service.jobs, job_events, partial(_parse_stream_spec, service.model.settings, values))
        async for output in _iter_stream_outputs(job, job_events):
            yield output

    gr.api(set_endpoint_signature(stream, STREAM_API, tuple[gr.FileData, dict]), api_name="stream", **SUBMIT_QUEUE)


def _add_job_endpoints(jobs: JobManager, job_events: JobEvents) -> None:
    async def follow_job(job_id: str) -> AsyncIterator[ClipOutput]:
        """Returns the progress and the result of an earlier job, as generate does."""
        job = await _attach_job(job_events, lambda: jobs.require_job(job_id))
        async for output in _iter_clip_outputs(job, job_events):
            yield output

    def cancel_job(job_id: str) -> None:
        """Stops a job after its current step. /job then returns what it finished."""
        with raise_as_gradio_error():
            jobs.cancel_job(jobs.require_job(job_id))

    async def continue_job(job_id: str) -> AsyncIterator[ClipOutput]:
        """Finishes a job that ZeroGPU refused a booking. Returns the whole result, as generate does.

        Args:
            job_id: The job_id in the report or the error of the unfinished job.
        """
        job = await _attach_job(job_events, lambda: jobs.continue_job(jobs.require_job(job_id)))
        async for output in _iter_clip_outputs(job, job_events):
            yield output

    for handler in (follow_job, continue_job):
        handler.__annotations__["return"] = ClipOutput  # Gradio takes the outputs from it
    gr.api(follow_job, api_name="job", **FOLLOW_QUEUE)
    gr.api(cancel_job, api_name="cancel_job", queue=False)
    gr.api(continue_job, api_name="continue_job", **SUBMIT_QUEUE)


def _parse_clip_spec(settings: Settings, values: tuple[Any, ...]) -> JobSpec:
    arguments = CLIP_API.bind_arguments(values)
    client_id = get_current_client_id(settings)
    rewrite_prompt = parse_upsample(arguments)
    return JobSpec(CLIP_API.parse_request(arguments), rewrite_prompt, client_id=client_id)


def _parse_stream_spec(settings: Settings, values: tuple[Any, ...]) -> JobSpec:
    request = STREAM_API.parse_request(STREAM_API.bind_arguments(values))
    return JobSpec(request, client_id=get_current_client_id(settings))


async def _submit_job(jobs: JobManager, job_events: JobEvents, parse_spec: Callable[[], JobSpec]) -> Job:
    with raise_as_gradio_error():
        spec = await asyncio.to_thread(parse_spec)  # it may unpack a storyboard
    return await _attach_job(job_events, lambda: jobs.submit_job(spec))


async def _attach_job(job_events: JobEvents, get_job: Callable[[], Job]) -> Job:
    with raise_as_gradio_error():
        return await job_events.attach_job(get_job)


async def _iter_clip_outputs(job: Job, job_events: JobEvents) -> AsyncIterator[Any]:
    """Yield the job's progress without a video, and then its first clip, whose report lists the other files."""
    async for event in _iter_job_events(job, job_events):
        if isinstance(event, Progress | Waiting):
            yield None, _serialize_progress(job, event), job.spec.request.prompt
    first_clip, *later_clips = job.clips
    other_clips = [{"seed": clip.report["seed"], "video": _serialize_file(clip.path)} for clip in later_clips]
    shots = [
        shot | {key: _serialize_file(first_clip.path.with_name(shot[key])) for key in ("video", "thumbnail")}
        for shot in first_clip.report["shots"]
    ]
    report = _add_outcome(first_clip.report | {"other_clips": other_clips, "shots": shots}, job)
    yield _serialize_file(first_clip.path), report, first_clip.prompt


async def _iter_stream_outputs(job: Job, job_events: JobEvents) -> AsyncIterator[tuple[Any, dict[str, Any]]]:
    async for event in _iter_job_events(job, job_events):
        if isinstance(event, StreamSegment):
            position = {name: getattr(event.segment, name) for name in ("index", "start", "seconds")}
            position |= {"whole": get_file_url(event.output_path), "job_id": job.id}
            yield _serialize_file(event.segment.path), position
    (clip,) = job.clips
    yield _serialize_file(clip.path), _add_outcome(clip.report, job)


async def _iter_job_events(job: Job, job_events: JobEvents) -> AsyncIterator[JobEvent]:
    """Raise the job's error only if it has no clip: an error response would lose the clips that it finished."""
    try:
        async with aclosing(job.iter_events(with_waiting=True)) as events:
            async for event in events:
                yield event
                if isinstance(event, Waiting) and event.reason == "queue":
                    job_events.send_position(event)
    except H3Error as error:
        if not job.clips:
            # With nothing finished, continuing helps only if it brings a fresh token.
            hint = _format_continuation(job) if error.code == "token_expired" else ""
            raise gr.Error(f"{error}{hint}", print_exception=False) from None


def _serialize_progress(job: Job, event: Progress | Waiting) -> dict[str, Any]:
    """Every output has the keys of a Progress, so that one loop can print them all."""
    if isinstance(event, Progress):
        fields = {name: value for name, value in vars(event).items() if name != "preview"}
    else:
        fields = {"stage": _STAGES_BY_REASON[event.reason], "done": 0, "total": 1, "part": 1, "parts": 1}
        if event.reason == "queue":
            fields |= {"queue_position": event.position, "running_jobs": event.num_running}
        elif event.reason == "weights":
            fields["message"] = event.message
    return fields | {"job_id": job.id}


def _serialize_file(path: Path) -> dict[str, Any]:
    mime_type = mimetypes.guess_type(path.name)[0]
    return gr.FileData(path=str(path), url=get_file_url(path), orig_name=path.name, mime_type=mime_type).model_dump()


def _format_continuation(job: Job) -> str:
    return f" To continue, call /continue_job with the job_id {job.id}." if job.can_continue else ""


def _add_outcome(report: dict[str, Any], job: Job) -> dict[str, Any]:
    report = report | {"job_id": job.id, "can_continue": job.can_continue}
    if job.error is None:
        return report
    warning = f"The run stopped early: {job.error}{_format_continuation(job)}"
    return report | {"complete": False, "warnings": (*report["warnings"], warning)}
