"""Adapts Gradio's queue to jobs: admission by client, a job's true position, and the cancellation of one event.

This module depends on the private attributes of `gradio.queueing.Queue`.
"""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import gradio as gr
from gradio.context import LocalContext
from gradio.server_messages import EstimationMessage

from h3_studio.api.clients import get_client_id
from h3_studio.api.queues import SUBMIT_QUEUE
from h3_studio.service.fairness import QueueFullError, check_queue_capacity
from h3_studio.service.generation import GenerationService
from h3_studio.service.jobs import Job, Waiting

_MAX_CANCELLED_EVENTS = 1000


class JobEvents:
    """Links each Gradio event to the job that it submitted. Create it after `blocks.queue()`, which makes the queue."""

    def __init__(self, blocks: gr.Blocks, service: GenerationService) -> None:
        self._queue, self._service = blocks._queue, service
        self._jobs = WeakKeyDictionary[Any, Job]()
        self._cancelled_ids = deque[str](maxlen=_MAX_CANCELLED_EVENTS)
        # Held from a job's submission until it is attached, so that admission never counts both it and its event.
        self._lock = threading.Lock()  # only off the event loop, since submission writes the database
        self._admission_lock = asyncio.Lock()
        self._push_event = self._queue.push  # Gradio's own, which `_admit_event` calls
        self._queue.push = self._admit_event
        # Gradio's own limit is one total, which one client's jobs would fill for everyone's estimates.
        self._queue.max_size = None

    async def attach_job(self, get_job: Callable[[], Job]) -> Job:
        """Return `get_job()`, which may submit it, and let the current event's cancellation cancel it."""
        event_id = LocalContext.event_id.get(None)
        event = self._queue.event_ids_to_events.get(event_id)

        def get_and_attach_job() -> Job:
            with self._lock:
                job = get_job()
                if event is not None:
                    self._jobs[event] = job
                if event_id in self._cancelled_ids:
                    self._service.jobs.cancel_job(job)
            return job

        return await asyncio.to_thread(get_and_attach_job)

    def send_position(self, waiting: Waiting) -> None:
        """Make gradio_client's `job.status()` report IN_QUEUE, with the job's rank."""
        if event := self._queue.event_ids_to_events.get(LocalContext.event_id.get(None)):
            queue_size = self._service.jobs.count_queued_jobs()
            self._queue.send_message(event, EstimationMessage(rank=waiting.position, queue_size=queue_size))

    async def cancel_event(self, event_id: str) -> None:
        """Cancel the event's job and its handler. Gradio would cancel all of the session's calls of that endpoint."""
        event = self._queue.event_ids_to_events.get(event_id)

        def cancel_attached_job() -> None:
            with self._lock:
                self._cancelled_ids.append(event_id[:64])
                if event is not None and event in self._jobs:
                    self._service.jobs.cancel_job(self._jobs[event])

        await asyncio.to_thread(cancel_attached_job)
        for task in asyncio.all_tasks():
            if task.get_name().endswith(f"<gradio-sep>{event_id}"):
                task.cancel()
                await asyncio.wait([task])

    async def _admit_event(self, body: Any, request: Any, username: str | None) -> tuple[bool, Any, str]:
        settings, group = self._service.model.settings, self._queue.blocks.fns[body.fn_index].concurrency_id
        client_id = get_client_id(request, settings)
        try:
            if group == SUBMIT_QUEUE["concurrency_id"]:
                async with self._admission_lock:
                    events = [each for each in self._queue.event_ids_to_events.values() if each.concurrency_id == group]
                    await asyncio.to_thread(self._check_job_capacity, client_id, events)
                    return await self._push_event(body, request, username)
            waiting_ids = [get_client_id(event.request, settings) for event in self._get_waiting_events(group)]
            check_queue_capacity(waiting_ids, client_id, settings.queue_size, "requests of this kind")
        except QueueFullError as error:
            return False, str(error), "queue_full"
        result = await self._push_event(body, request, username)
        self._move_last_event_forward(self._get_waiting_events(group), client_id)
        return result

    def _check_job_capacity(self, client_id: str, submitting_events: list[Any]) -> None:
        settings = self._service.model.settings
        with self._lock:
            arriving_events = [event for event in submitting_events if event not in self._jobs]
            arriving_ids = [get_client_id(event.request, settings) for event in arriving_events]
            self._service.jobs.check_capacity(client_id, arriving_ids)

    def _get_waiting_events(self, group: str) -> list[Any]:
        event_queue = self._queue.event_queue_per_concurrency_id.get(group)
        return event_queue.queue if event_queue else []

    def _move_last_event_forward(self, events: list[Any], client_id: str) -> None:
        """Put a client's nth waiting event ahead of the other clients' later ones."""
        client_ids = [get_client_id(event.request, self._service.model.settings) for event in events]
        counts, client_count = Counter[str](), client_ids.count(client_id)
        for index, other_id in enumerate(client_ids):
            counts[other_id] += 1
            if counts[other_id] > client_count:
                events.insert(index, events.pop())
                return
