"""The state of a job as the page shows it. Each status is complete, so a browser may miss any of them."""

import json
from typing import Any

from h3_engine.geometry import FPS
from h3_engine.prompting.template import strip_keyframe_sentence
from h3_engine.schema.events import Progress
from h3_engine.schema.request import Request
from h3_studio.api.uploads import get_file_url
from h3_studio.service.formatting import format_progress, format_report, format_waiting
from h3_studio.service.jobs import Clip, Job, JobStatus, StreamSegment
from h3_studio.ui.messages import reword_message, reword_warnings
from h3_studio.ui.previews import encode_animation


def get_version(job: Job) -> str:
    """Return a value that changes whenever the job's status does."""
    return f"{job.status} {len(job.events)} {job.waiting}"


def describe_job(job: Job, known_preview_index: int | None, window_seconds: float) -> dict[str, Any]:
    """The preview is left out if it is the one at `known_preview_index`, which the browser has."""
    # Read before the events, so that a finished job's status has all of its clips.
    status: dict[str, Any] = {"version": get_version(job), "outcome": _describe_outcome(job)}
    events = list(job.events)
    progress = job.progress
    waiting = job.waiting
    status |= {"text": "Starting", "fraction": None, "part": progress.part if progress else 0}
    if progress:
        is_sampling = progress.stage == "sample"
        status["text"] = format_progress(progress, job.is_stream)
        status["fraction"] = progress.done / progress.total if is_sampling else None
    if segments := [event for event in events if isinstance(event, StreamSegment)]:
        segment, total_seconds = segments[-1].segment, segments[-1].total_frames / FPS
        end_time = segment.start + segment.seconds
        status["text"] = f"Streaming: {end_time:.1f} of {total_seconds:.1f} s"
        status["fraction"] = end_time / total_seconds
        status["stream"] = {"segment_count": segment.index + 1, "latest_url": get_file_url(segment.path)}
    if waiting:
        status |= {"text": format_waiting(waiting), "fraction": None}
    for index, event in enumerate(events):
        if isinstance(event, Progress) and event.preview is not None and index != known_preview_index:
            status |= {"preview_index": index, "preview_url": encode_animation(event.preview, window_seconds)}
    return status | {"clips": [_describe_clip(job, event) for event in events if isinstance(event, Clip)]}


def _describe_outcome(job: Job) -> dict[str, Any] | None:
    if not job.is_finished:
        return None
    if job.error is None:
        return {"text": ""}
    suffix = " What was finished is in the gallery." if job.clips else ""
    if job.status == JobStatus.CANCELLED:
        return {"text": ("Stopped." if job.is_stream else "Cancelled.") + suffix, "level": "info"}
    return {
        "text": reword_message(str(job.error)) + suffix,
        "level": "error",
        "can_continue": job.can_continue,
        "needs_token": job.can_continue and job.error.code == "token_expired",
    }


def _describe_clip(job: Job, clip: Clip) -> dict[str, Any]:
    """Seeds and the report are strings, because JavaScript rounds integers above 2^53."""
    report, seconds = clip.report, clip.report["frames"] / FPS
    shots = [
        {
            "seed": str(shot["seed"]),
            "url": get_file_url(clip.path.with_name(shot["video"])),
            "thumbnail_url": get_file_url(clip.path.with_name(shot["thumbnail"])),
        }
        for shot in report.get("shots", ())
    ]
    return {
        "url": get_file_url(clip.path),
        "file": {"name": clip.path.name, "path": str(clip.path), "kind": "video", "duration": seconds},
        "seconds": seconds,
        "seed": str(report["seed"]),
        "summary": format_report(report),
        "warnings": reword_warnings(report["warnings"]),
        "report": json.dumps(report, indent=2, ensure_ascii=False),
        "last_prompt": strip_keyframe_sentence(_get_last_prompt(job, clip)),
        "shots": shots,
    }


def _get_last_prompt(job: Job, clip: Clip) -> str:
    """Return the prompt of the clip's end, which an extension or a retake starts from."""
    request = job.spec.request
    if not isinstance(request, Request):
        end_time = clip.report["frames"] / FPS
        return [request.prompt, *(each.prompt for each in request.prompt_changes if each.seconds < end_time)][-1]
    if request.storyboard:
        shot = request.storyboard[: len(clip.report["shots"]) or None][-1]
        return f"{request.prompt} {shot.prompt}".strip()
    return [request.prompt, *request.window_prompts][: clip.report["windows"]][-1]
