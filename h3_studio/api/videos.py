"""The job API, /v1/videos, in the form of OpenAI's video API, which vLLM-Omni and SGLang also serve."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from h3_engine.errors import InputError
from h3_engine.geometry import FPS
from h3_engine.schema.validators import make_value_error
from h3_engine.utils.disk_cache import delete_entry
from h3_studio.api.clients import get_client_id
from h3_studio.api.gradio_routes import MAX_TEXT_BYTES, limit_body_size, read_json_object
from h3_studio.api.uploads import check_uploads
from h3_studio.api.video_body import BodyFiles, parse_form
from h3_studio.api.video_fields import TEXT_KEYS, make_body_schema, parse_video_request
from h3_studio.service.generation import GenerationService
from h3_studio.service.jobs import Job, JobSpec, JobStatus
from h3_studio.service.storage import make_storage_error

_STATUSES = {JobStatus.RUNNING: "in_progress", JobStatus.CANCELLED: "failed"}  # clients know no other statuses
_STAGE_RANGES = {"condition": (0.0, 0.05), "sample": (0.05, 0.85), "decode": (0.85, 1.0)}  # of a task's progress


class VideoError(BaseModel):
    code: str
    message: str
    param: str | None = Field(description="The request field that caused the error, if it is known.")


class ErrorResponse(BaseModel):
    error: VideoError


class Video(BaseModel):
    id: str
    object: Literal["video"] = "video"
    model: str
    status: str = Field(description="queued, in_progress, completed or failed. A cancelled job has failed.")
    progress: int = Field(description="From 0 to 100.")
    queue_position: int | None = Field(description="While it is queued, how many queued jobs start earlier.")
    created_at: int
    completed_at: int | None
    expires_at: int | None = Field(description="It is earlier if the server's disk limit is reached.")
    prompt: str
    seconds: str
    size: str
    remixed_from_video_id: None = None
    error: VideoError | None
    reports: list[dict[str, Any]] = Field(description="One for each mp4 that is finished, also if the job failed.")


class VideoList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedVideo(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


def make_video_router(service: GenerationService) -> APIRouter:
    jobs, settings = service.jobs, service.model.settings
    router = APIRouter(prefix="/v1/videos", responses={"4XX": {"model": ErrorResponse}})
    body_types = dict.fromkeys(("application/json", "multipart/form-data"), {"schema": make_body_schema()})  # noqa: RUF024

    @router.post("", openapi_extra={"requestBody": {"required": True, "content": body_types}})
    async def create_video(request: Request, idempotency_key: Annotated[str | None, Header()] = None) -> Video:
        """Validates the request and queues a job. Repeating an Idempotency-Key returns the first request's job."""
        client_id = get_client_id(request, settings)
        if idempotency_key:  # without an API key, another client could guess the key and so obtain the job's id
            scope = "" if settings.api_key else client_id
            idempotency_key = hashlib.sha256(f"{scope} {idempotency_key}".encode()).hexdigest()
        async with _read_fields(request, settings.max_upload_mb * 2**20) as fields:
            job = await asyncio.to_thread(_submit_video, service, fields, client_id, idempotency_key or None)
        return _serialize_job(job, service)

    @router.get("")
    async def list_videos(
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> VideoList:
        """Lists this API's jobs, newest first by default. Only a server with H3_API_KEY does so."""
        if not settings.api_key:
            message = "A server without H3_API_KEY lists no jobs, since they may be other people's; keep their ids."
            raise InputError(message, code="api_key_required")
        videos = [job for job in jobs.list_jobs() if job.spec.is_durable][:: 1 if order == "asc" else -1]
        if after is not None:
            if (previous := jobs.get_job(after)) not in videos:
                raise make_value_error("after", after, "give the id of a video that still exists", "after")
            videos = videos[videos.index(previous) + 1 :]
        data = [_serialize_job(job, service) for job in videos[:limit]]
        first_id, last_id = (data[0].id, data[-1].id) if data else (None, None)
        return VideoList(data=data, first_id=first_id, last_id=last_id, has_more=len(videos) > limit)

    @router.get("/{video_id}")
    async def retrieve_video(video_id: str) -> Video:
        """Returns a job's status. A failed job is also answered with HTTP 200."""
        return _serialize_job(_require_video(service, video_id), service)

    @router.get("/{video_id}/content", response_class=FileResponse, responses={200: {"content": {"video/mp4": {}}}})
    async def download_content(
        video_id: str, variant: Literal["video"] = "video", index: Annotated[int, Query(ge=0)] = 0
    ) -> FileResponse:
        """Returns the mp4 of variation `index`. A failed or cancelled job returns what it finished."""
        path = _get_result_path(service, video_id, index)
        return FileResponse(path, media_type="video/mp4", filename=path.name, headers={"Content-Encoding": "identity"})

    @router.post("/{video_id}/cancel")
    async def cancel_video(video_id: str) -> Video:
        """Stops a job and waits for its current step. The windows and variations that it finished are kept."""
        await asyncio.to_thread(jobs.cancel_job, job := _require_video(service, video_id))
        await job.wait_until_finished()
        return _serialize_job(job, service)

    @router.delete("/{video_id}")
    def delete_video(video_id: str) -> DeletedVideo:
        """Cancels a job, and deletes its record, uploads and results."""
        jobs.delete_job(_require_video(service, video_id))
        return DeletedVideo(id=video_id)

    return router


def _require_video(service: GenerationService, video_id: object) -> Job:
    if (job := service.jobs.get_job(video_id)) is None or not job.spec.is_durable:
        message = "There is no video with this id; it has expired, or was deleted."
        raise InputError(message, code="job_not_found", param="video_id")
    return job


def _get_result_path(service: GenerationService, video_id: object, index: int = 0) -> Path:
    job = _require_video(service, video_id)
    if index >= len(job.clips) or not job.clips[index].path.exists():
        message = f"The job is {job.status}, and has {len(job.clips)} finished videos."
        raise InputError(message, code="no_content", param="index" if job.clips else "video_id")
    return job.clips[index].path


def _submit_video(
    service: GenerationService, fields: dict[str, Any], client_id: str, idempotency_key: str | None
) -> Job:
    job = None
    with service.file_store.pin_new_entry(client_id, "upload") as upload_directory:
        try:
            files = BodyFiles(upload_directory, partial(_get_result_path, service))
            body = files.store_files(fields)
            digest = files.compute_body_digest(body)
            job = service.jobs.find_job_by_key(idempotency_key) or service.jobs.submit_job(
                _make_spec(service, body, digest, client_id, idempotency_key, upload_directory)
            )
        finally:
            if job is None or job.spec.upload_directory != upload_directory:
                delete_entry(upload_directory)
    if job.spec.metadata["body_digest"] != digest:
        message = "This Idempotency-Key was used for a different request; send a new key."
        raise InputError(message, code="idempotency_conflict", param="Idempotency-Key")
    return job


def _make_spec(
    service: GenerationService, body: dict[str, Any], digest: str, client_id: str, key: str | None, directory: Path
) -> JobSpec:
    service.jobs.check_capacity(client_id)
    check_uploads(service.file_store, body)
    video_request = parse_video_request(body)
    try:
        summary = service.summarize_request(video_request.request)
    except InputError as error:
        raise video_request.add_error_param(error) from None
    video_request.check_asserted_values(summary)
    size, frame_count = summary.output.delivered_size, summary.output.num_delivered_frames
    return JobSpec(
        video_request.request,
        video_request.rewrite_prompt,
        client_id=client_id,
        idempotency_key=key,
        metadata={"body_digest": digest, "width": size[0], "height": size[1], "frames": frame_count},
        is_durable=True,
        upload_directory=directory,
    )


@asynccontextmanager
async def _read_fields(request: Request, max_bytes: int) -> AsyncIterator[dict[str, Any]]:
    """Yield the body's fields. The temporary files of a form are closed on exit."""
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    limited_request = limit_body_size(request, max_bytes)
    if not is_form:
        yield await read_json_object(limited_request)
        return
    try:
        form = await limited_request.form(max_part_size=MAX_TEXT_BYTES)
    except OSError as error:
        raise make_storage_error(error) from None
    try:
        yield parse_form(form.multi_items(), TEXT_KEYS)
    finally:
        await form.close()


def _serialize_job(job: Job, service: GenerationService) -> Video:
    status, waiting, finished_at = job.status, job.waiting, job.finished_at  # first: the rest is then no older
    clips, error = job.clips, job.error
    output = clips[0].report if clips else job.spec.metadata
    code = "cancelled" if status == JobStatus.CANCELLED else error and error.code
    return Video(
        id=job.id,
        model=service.model.checkpoint.name,
        status=_STATUSES.get(status, status),
        progress=100 if status == JobStatus.COMPLETED else min(99, int(100 * _get_progress_fraction(job))),
        queue_position=waiting.position if waiting and waiting.reason == "queue" else None,
        created_at=int(job.created_at),
        completed_at=None if finished_at is None else int(finished_at),
        expires_at=None if finished_at is None else int(finished_at + service.file_store.keep_seconds),
        prompt=clips[0].prompt if clips else job.spec.request.prompt,
        seconds=f"{round(output['frames'] / FPS, 2):g}",
        size=f"{output['width']}x{output['height']}",
        error=VideoError(code=code, message=str(error), param=error.param) if error and code else None,
        reports=[clip.report for clip in clips],
    )


def _get_progress_fraction(job: Job) -> float:
    if (progress := job.progress) is None:
        return 0.0
    start, stop = _STAGE_RANGES.get(progress.stage, _STAGE_RANGES["sample"])
    return (progress.part - 1 + start + (stop - start) * progress.done / max(progress.total, 1)) / progress.parts
