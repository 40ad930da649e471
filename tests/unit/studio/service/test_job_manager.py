import asyncio
import contextvars
import gc
import shutil
import sqlite3
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from h3_core import CancelledError, GenerationError, H3Error, InputError, Lora, Progress, Request, StreamRequest
from h3_engine.schema.constraints import validate_request
from h3_engine.schema.request import Keyframe, Reference, Shot
from h3_studio.service import job_manager
from h3_studio.service.fairness import QueueFullError
from h3_studio.service.job_manager import JobManager
from h3_studio.service.job_store import JobStore
from h3_studio.service.jobs import Clip, JobSpec, JobStatus, Waiting
from h3_studio.service.storage import FileStore, get_latents_path

SPEC = JobSpec(Request("A fox."))
STEP = Progress("sample", 1, 1)
TIMEOUT_SECONDS = 30


@pytest.fixture
def file_store(tmp_path):
    (tmp_path / "files").mkdir()
    return FileStore(tmp_path / "files", 3600, 2**30)


@pytest.fixture
def make_manager(file_store, tmp_path):
    """Managers share the database. One that is not closed stands for a killed server."""
    managers = []

    def make(run_job, queue_size=20, database_name="jobs.sqlite"):
        store = FileStore(file_store.root, 3600, 2**30) if managers else file_store
        managers.append(JobManager(run_job, 1, queue_size, store, JobStore(tmp_path / database_name)))
        managers[-1].start()
        return managers[-1]

    yield make
    for manager in managers:
        manager.close()


@pytest.fixture
def restart_after_kill(make_manager, tmp_path):
    def restart(run_job, previous_name="jobs.sqlite"):
        shutil.copy(tmp_path / previous_name, tmp_path / f"{previous_name}-copy")  # which the old manager cannot change
        return make_manager(run_job, database_name=f"{previous_name}-copy")

    return restart


def run_coroutine(coroutine):
    with ThreadPoolExecutor(1) as pool:  # Playwright may have left an event loop on this thread
        return pool.submit(asyncio.run, asyncio.wait_for(coroutine, TIMEOUT_SECONDS)).result()


def read_events(job, limit=None, with_waiting=False):
    async def collect_events():
        events = []
        async with aclosing(job.iter_events(with_waiting)) as iterator:
            async for event in iterator:
                events.append(event)
                if len(events) == limit:
                    break
        return events

    return run_coroutine(collect_events())


def finish_job(job):
    run_coroutine(job.wait_until_finished())
    return job


def write_clip(job):
    job.output_directory.mkdir(exist_ok=True)
    (path := job.output_directory / "fox.mp4").touch()
    yield Clip(path, {"seed": 2**62 + 1}, job.spec.request.prompt)


def run_until_cancelled(job):
    yield STEP
    assert job.cancel_event.wait(TIMEOUT_SECONDS)
    yield from write_clip(job)
    raise CancelledError("Cancelled.")


def test_job_outlives_its_reader(make_manager):
    may_finish = threading.Event()

    def run_job(job):
        yield STEP
        assert may_finish.wait(TIMEOUT_SECONDS)
        yield from write_clip(job)

    manager = make_manager(run_job)
    job_id = manager.submit_job(SPEC).id
    assert read_events(manager.get_job(job_id), limit=1) == [STEP]
    assert manager.get_job(job_id).status == JobStatus.RUNNING
    may_finish.set()
    job = finish_job(manager.get_job(job_id))
    assert (job.status, read_events(job)) == (JobStatus.COMPLETED, job.clips)


def test_consecutive_jobs_share_a_thread(make_manager):
    threads = []
    manager = make_manager(lambda _: threads.append(threading.current_thread()) or ())
    for _ in range(2):
        finish_job(manager.submit_job(SPEC))
    manager.close()
    assert threads[0] is threads[1]  # torch caches cuDNN's plans per thread
    assert not threads[0].is_alive()


def test_cancelled_job_keeps_finished_clips(make_manager):
    manager = make_manager(run_until_cancelled)
    manager.cancel_job(job := manager.submit_job(SPEC))
    with pytest.raises(CancelledError):
        read_events(job)
    assert job.status == JobStatus.CANCELLED
    assert job.clips[0].path.exists()


def test_cancelling_queued_job_moves_others_up(make_manager):
    manager = make_manager(run_until_cancelled)
    jobs = first, second, third = [manager.submit_job(SPEC) for _ in range(3)]
    assert read_events(third, 1, with_waiting=True) == [Waiting("queue", position=1, num_running=1)]
    manager.cancel_job(second)
    assert [job.status for job in jobs] == [JobStatus.RUNNING, JobStatus.CANCELLED, JobStatus.QUEUED]
    assert third.waiting.position == 0
    manager.cancel_job(first)
    assert read_events(third, limit=1) == [STEP]
    assert (first.status, second.events, third.waiting) == (JobStatus.CANCELLED, [], None)


def test_client_that_fills_queue_delays_others_by_one_job(make_manager):
    manager = make_manager(run_until_cancelled, queue_size=4)
    for _ in range(5):
        manager.submit_job(SPEC)
    with pytest.raises(QueueFullError, match="4 jobs are waiting, and 4 of them are yours"):
        manager.submit_job(SPEC)
    assert manager.submit_job(replace(SPEC, client_id="other")).waiting.position == 1


def test_failed_job_keeps_error_fields_and_releases_inputs(make_manager):
    references = []

    def run_job(job):
        pixels = np.zeros(1)
        references.append(weakref.ref(pixels))
        yield STEP
        raise InputError("Bad seed.", param="seed")

    job = finish_job(make_manager(run_job).submit_job(SPEC))
    assert (job.status, job.error.param, str(job.error)) == (JobStatus.FAILED, "seed", "Bad seed.")
    gc.collect(0)
    assert references[0]() is None


def test_unexpected_error_message_is_only_logged(make_manager, caplog):
    def run_job(job):
        raise KeyError("/a/private/path")

    with pytest.raises(GenerationError, match=r"^The run failed with KeyError; [^/]+$"):
        read_events(make_manager(run_job).submit_job(SPEC))
    assert "/a/private/path" in caplog.text


def test_only_latest_preview_is_kept(make_manager):
    def run_job(job):
        yield from (Progress("sample", step, 3, preview=np.zeros(1)) for step in (1, 2, 3))
        assert job.cancel_event.wait(TIMEOUT_SECONDS)

    read_events(job := make_manager(run_job).submit_job(SPEC), limit=3)
    assert [(event.done, event.preview is not None) for event in job.events] == [(1, False), (2, False), (3, True)]


def test_queued_job_runs_in_its_submitters_context(make_manager):
    user, may_finish, users = contextvars.ContextVar("user"), threading.Event(), []

    def run_job(job):
        users.append(user.get())
        assert may_finish.wait(TIMEOUT_SECONDS)
        yield STEP

    manager = make_manager(run_job)
    for name in ("a", "b"):
        user.set(name)
        job = manager.submit_job(SPEC)
    may_finish.set()
    finish_job(job)
    assert users == ["a", "b"]


def test_stream_stops_only_without_viewer(make_manager, monkeypatch):
    monkeypatch.setattr(job_manager, "STREAM_GRACE_SECONDS", 0.05)
    clock = SimpleNamespace(time=time.time, monotonic=lambda: 0)
    monkeypatch.setattr("h3_studio.service.jobs.time", clock)
    manager = make_manager(run_until_cancelled)

    async def watch_stream():
        job = manager.submit_job(JobSpec(StreamRequest("A fox.")))
        async with aclosing(job.iter_events()) as events:
            await anext(events)
            clock.monotonic = time.monotonic  # only now, so that a slow submission does not use up the grace period
            await asyncio.sleep(0.2)
            assert job.status == JobStatus.RUNNING
        return job

    assert finish_job(run_coroutine(watch_stream())).status == JobStatus.CANCELLED


def test_queued_job_pins_its_uploads(make_manager, file_store, monkeypatch):
    manager, upload = make_manager(run_until_cancelled), file_store.root / "upload" / "a.png"
    upload.parent.mkdir()
    manager.submit_job(SPEC)
    job = manager.submit_job(JobSpec(Request("A fox.", upload)))
    monkeypatch.setattr(file_store, "keep_seconds", -1)
    file_store.evict_entries()
    assert upload.parent.exists()
    manager.cancel_job(job)
    file_store.evict_entries()
    assert not upload.parent.exists()
    assert manager.get_job(job.id) is None


def test_record_is_deleted_with_its_result(make_manager, file_store, tmp_path):
    manager = make_manager(write_clip)
    spec = JobSpec(Request("My secret."), idempotency_key="key")
    job = finish_job(manager.submit_job(spec))
    assert manager.submit_job(spec) is job
    assert b"My secret." in (tmp_path / "jobs.sqlite").read_bytes()
    shutil.rmtree(job.output_directory)
    file_store.evict_entries()
    assert b"My secret." not in (tmp_path / "jobs.sqlite").read_bytes()
    with pytest.raises(InputError, match="has expired"):
        manager.require_job(job.id)
    assert manager.submit_job(spec) is not job


def test_deleted_running_job_leaves_no_files(make_manager, file_store):
    manager = make_manager(run_until_cancelled)
    manager.delete_job(job := manager.submit_job(SPEC))
    finish_job(job)
    assert (manager.list_jobs(), list(file_store.root.iterdir())) == ([], [])


@pytest.mark.parametrize(
    "request_",
    [
        Request("A fox.", references=(Reference(Path("/a/b.mp4"), 1, False),), keyframes=(Keyframe(1, Path("/a/c")),)),
        Request("A fox.", loras=(Lora("a/b", 0.5, from_visitor=True),), source=Path("/a/b"), retake=(1, 2), seed=2**62),
        Request(storyboard=(Shot("One.", first_frame=Path("/a/b")), Shot("Two.", transition="continue"))),
    ],
)
def test_restart_recovers_jobs(make_manager, restart_after_kill, request_):
    manager = make_manager(lambda job: write_clip(job) if job.spec == SPEC else run_until_cancelled(job))
    spec = JobSpec(validate_request(request_), metadata={"a": [1]}, idempotency_key="key")
    completed = finish_job(manager.submit_job(SPEC))
    running, queued = manager.submit_job(spec), manager.submit_job(SPEC)

    restarted = restart_after_kill(write_clip)
    assert restarted.get_job(completed.id).clips == completed.clips
    assert restarted.submit_job(spec).spec == spec
    assert [finish_job(restarted.get_job(job.id)).status for job in (running, queued)] == [JobStatus.COMPLETED] * 2


def test_job_is_not_rerun_after_second_crash(make_manager, restart_after_kill):
    job_id = make_manager(run_until_cancelled).submit_job(SPEC).id
    assert restart_after_kill(run_until_cancelled).get_job(job_id).status == JobStatus.RUNNING
    with pytest.raises(H3Error, match="The server stopped twice"):
        read_events(restart_after_kill(run_until_cancelled, "jobs.sqlite-copy").get_job(job_id))


@pytest.mark.parametrize("is_orderly", [False, True])
def test_cancelled_job_is_not_rerun_after_restart(make_manager, restart_after_kill, monkeypatch, is_orderly):
    monkeypatch.setattr(job_manager, "_SHUTDOWN_TIMEOUT_SECONDS", 0)
    may_stop = threading.Event()

    def run_long_step(job):
        assert may_stop.wait(TIMEOUT_SECONDS)
        yield from run_until_cancelled(job)

    manager = make_manager(run_long_step)
    manager.cancel_job(job := manager.submit_job(replace(SPEC, is_durable=True)))
    if is_orderly:
        manager.close()
    status = restart_after_kill(write_clip).get_job(job.id).status
    may_stop.set()
    assert status == finish_job(job).status == JobStatus.CANCELLED


def test_latents_are_found_after_restart(make_manager, file_store, tmp_path):
    (clip,) = finish_job(make_manager(write_clip).submit_job(SPEC)).clips
    (latents_path := get_latents_path(clip.path)).parent.mkdir()
    latents_path.touch()
    restarted_store = FileStore(file_store.root, 3600, 2**30)
    with closing(JobStore(tmp_path / "jobs.sqlite")) as job_store:
        JobManager(write_clip, 1, 20, restarted_store, job_store)
    assert restarted_store.find_latents(clip.path) == latents_path


def test_recovered_jobs_with_same_key_can_be_deleted(make_manager, restart_after_kill, monkeypatch):
    manager, spec = make_manager(write_clip), replace(SPEC, idempotency_key="key")
    with monkeypatch.context() as patch:
        patch.setattr(JobStore, "delete_job", lambda store, job_id: None)  # as on a full disk
        manager.delete_job(finish_job(manager.submit_job(spec)))
    job_id = finish_job(manager.submit_job(spec)).id
    restarted = restart_after_kill(write_clip)  # deletes the first job, whose result is gone
    job = restarted.find_job_by_key("key")
    assert job.id == job_id
    restarted.delete_job(job)
    assert restarted.list_jobs() == []


def test_shutdown_keeps_only_durable_jobs(make_manager, file_store):
    manager = make_manager(lambda job: run_until_cancelled(job) if job.spec.is_durable else write_clip(job))
    transient, durable = finish_job(manager.submit_job(SPEC)), manager.submit_job(replace(SPEC, is_durable=True))
    manager.close()
    assert not transient.output_directory.exists()
    (job,) = make_manager(write_clip).list_jobs()
    assert (job.id, finish_job(job).status, job.crash_count) == (durable.id, JobStatus.COMPLETED, 0)


def test_corrupt_record_loses_only_its_job(make_manager, restart_after_kill, tmp_path):
    manager = make_manager(write_clip)
    corrupt, intact = (finish_job(manager.submit_job(SPEC)) for _ in range(2))
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite", autocommit=True)) as connection:
        statement = "UPDATE jobs SET record = CAST(replace(record, 'fox', 'cat') AS BLOB) WHERE id = ?"
        connection.execute(statement, [corrupt.id])
    assert [job.id for job in restart_after_kill(write_clip).list_jobs()] == [intact.id]


def test_corrupt_database_is_replaced(make_manager, tmp_path):
    (tmp_path / "jobs.sqlite").write_bytes(b"not a database" * 100)
    assert finish_job(make_manager(write_clip).submit_job(SPEC)).status == JobStatus.COMPLETED
