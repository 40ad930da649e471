"""The functions that the page's scripts call. The browser holds all of the page's state, so these keep none."""

import asyncio
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import anyio

from h3_engine import limits
from h3_engine.errors import H3Error, InputError
from h3_engine.media.mp4_metadata import read_settings
from h3_engine.schema.request import DEFAULT_SECONDS, Request
from h3_engine.schema.storyboard_file import save_storyboard
from h3_engine.schema.validators import validate_integer, validate_number, validate_value
from h3_studio.api.clients import get_current_client_id
from h3_studio.api.gradio_schema import CLIP_API
from h3_studio.api.uploads import get_file_url, make_file_data
from h3_studio.service.formatting import format_rewrite
from h3_studio.service.generation import GenerationService
from h3_studio.service.jobs import JobSpec
from h3_studio.service.storage import make_storage_error
from h3_studio.ui import previews, restore
from h3_studio.ui.controls import Tab
from h3_studio.ui.estimates import estimate_form
from h3_studio.ui.forms import NO_CONTROL_ID, FormError, FormParser
from h3_studio.ui.job_status import describe_job, get_version
from h3_studio.ui.messages import reword_message

Json = dict[str, Any]
Data = Mapping[str, Any]

# Threads by kind of work, so that an estimate never waits for a file to be decoded or for a chat model.
_THREAD_COUNTS = {"headers": 4, "decoding": 2, "rewriting": 4, "jobs": 8}
_POLL_TIMEOUT_SECONDS, _POLL_INTERVAL_SECONDS = 5, 0.1
_MIN_RUN_KEY_LENGTH = 16


class PageHandlers:
    def __init__(self, service: GenerationService) -> None:
        self._service = service
        self._thread_limiters = {name: anyio.CapacityLimiter(count) for name, count in _THREAD_COUNTS.items()}
        self._client_locks = WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        groups: dict[str, list[Callable[[Data], Json]]] = {
            "headers": [self.estimate, self.probe_file, self.restore_settings, self.submit_job],
            "decoding": [self.preview_file, self.save_storyboard, self.open_storyboard],
            "rewriting": [self.rewrite, self.send_prompt],
            "jobs": [self.poll_job, self.cancel_job, self.continue_job, self.get_status],
        }
        self._handlers = {each.__name__: (each, group) for group, handlers in groups.items() for each in handlers}

    async def handle_call(self, name: str, data: Data) -> Json:
        """Return the result of the handler `name`, or {"errors": messages by control id}."""
        if name not in self._handlers:
            return {"errors": {NO_CONTROL_ID: "The page is outdated; reload it."}}
        handler, group = self._handlers[name]
        try:
            if handler == self.poll_job:
                await self._wait_for_change(data)
            # A client uses one thread of a group at a time, which leaves the others to other clients.
            async with self._client_locks.setdefault((group, self._get_client_id()), asyncio.Lock()):
                return await anyio.to_thread.run_sync(handler, data, limiter=self._thread_limiters[group])
        except FormError as error:
            return {"errors": error.errors}
        except H3Error as error:
            return {"errors": {NO_CONTROL_ID: reword_message(str(error))}}

    def get_status(self, data: Data) -> Json:
        return {"status": self._service.get_status()}

    def estimate(self, data: Data) -> Json:
        return estimate_form(self._service, self._make_parser(data, allow_blank_prompts=True))

    def rewrite(self, data: Data) -> Json:
        parser = self._make_parser(data)
        request = parser.parse_request()
        form = parser.form
        with parser.assign_errors():
            _, rewrite = self._service.rewrite_prompts(request)
        rows = [form, *form.get("window_prompts", ()), *form.get("storyboard", ())]
        texts = [rewrite.request.prompt, *rewrite.window_prompts, *rewrite.shot_prompts]
        return {
            "prompts": {row["id"]: text for row, text in zip(rows, texts, strict=False)},
            "message": f"{format_rewrite(rewrite.by)} Edit it, then generate.",
            "warnings": rewrite.warnings,
        }

    def probe_file(self, data: Data) -> Json:
        return previews.describe_file(self._resolve_file(data))

    def preview_file(self, data: Data) -> Json:
        crop_size = None
        if data.get("crop"):
            width, height = (validate_integer("crop", side, 1, 2 * limits.MAX_CANVAS_SIDE) for side in data["crop"])
            crop_size = width, height
        seconds = validate_number("seconds", data.get("seconds", 0), 0, limits.MAX_FILE_SECONDS)
        max_side = data.get("max_side", previews.THUMBNAIL_SIDE)
        max_side = validate_integer("max_side", max_side, 2, previews.MAX_PREVIEW_SIDE)
        is_mask = bool(data.get("is_mask"))
        return {"url": previews.encode_preview(self._resolve_file(data), crop_size, seconds, max_side, is_mask)}

    def restore_settings(self, data: Data) -> Json:
        tab, values = restore.restore_settings(read_settings(self._resolve_file(data)))
        notice = "The clip's settings are restored. An mp4 does not carry its input files, so add any that are marked."
        has_prompt = all(each.get("prompt") for each in values.get("storyboard", [values]))
        return {"tab": tab, "values": values, "notice": notice + " It has no prompt stored." * (not has_prompt)}

    def save_storyboard(self, data: Data) -> Json:
        request = self._make_parser(data).parse_request()
        assert isinstance(request, Request)
        with self._service.file_store.pin_new_entry(self._get_client_id(), "upload") as directory:
            try:
                directory.mkdir()
                save_storyboard(request, directory / "storyboard.zip")
            except OSError as error:
                raise make_storage_error(error) from error
        return {"url": get_file_url(directory / "storyboard.zip")}

    def open_storyboard(self, data: Data) -> Json:
        request = CLIP_API.parse_request({"storyboard": make_file_data(self._resolve_file(data))})
        return {"tab": "storyboard", "values": restore.restore_storyboard(request), "notice": "The storyboard is open."}

    def submit_job(self, data: Data) -> Json:
        """Submitting the same `key` again, as the page does after a lost connection, returns the same job."""
        if len(key := validate_value(str, data["key"], "key")) < _MIN_RUN_KEY_LENGTH:
            raise InputError(f"key is too short to be unguessable; use {_MIN_RUN_KEY_LENGTH} characters or more.")
        jobs, idempotency_key = self._service.jobs, f"page-{key}"
        if job := jobs.find_job_by_key(idempotency_key):
            return {"job_id": job.id}
        parser = self._make_parser(data)
        request = parser.parse_request(bool(data.get("embed_prompt")))
        with parser.assign_errors():
            self._service.summarize_request(request)  # so that a refusal appears at its control, and not after a wait
        is_clip = isinstance(request, Request)
        spec = JobSpec(
            request,
            previews=is_clip,
            accepts_prompts=not is_clip,
            client_id=self._get_client_id(),
            idempotency_key=idempotency_key,
        )
        return {"job_id": jobs.submit_job(spec).id}

    def poll_job(self, data: Data) -> Json:
        seconds = validate_number("window_seconds", data.get("window_seconds") or DEFAULT_SECONDS, 0.1, 3600)
        return describe_job(self._service.jobs.require_job(data["job_id"]), data.get("preview_index"), seconds)

    def cancel_job(self, data: Data) -> Json:
        self._service.jobs.cancel_job(self._service.jobs.require_job(data["job_id"]))
        return {}

    def continue_job(self, data: Data) -> Json:
        return {"job_id": self._service.jobs.continue_job(self._service.jobs.require_job(data["job_id"])).id}

    def send_prompt(self, data: Data) -> Json:
        self._service.send_prompt(data.get("job_id", ""), data["prompt"])
        return {}

    async def _wait_for_change(self, data: Data) -> None:
        """Wait here and not in the browser, which throttles the timers of a hidden tab."""
        job = self._service.jobs.require_job(data["job_id"])
        deadline = time.monotonic() + _POLL_TIMEOUT_SECONDS
        while True:
            job.mark_viewed()
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            if get_version(job) != data.get("version") or time.monotonic() > deadline:
                return

    def _make_parser(self, data: Data, allow_blank_prompts: bool = False) -> FormParser:
        return FormParser(
            validate_value(Tab, data["tab"], "tab"), data["form"], self._service.file_store, allow_blank_prompts
        )

    def _resolve_file(self, data: Data) -> Path:
        return self._service.file_store.resolve_upload(data["file"]["path"])

    def _get_client_id(self) -> str:
        return get_current_client_id(self._service.model.settings)
