"""`ZeroGpuExecutor` on the real `spaces` package, without a server. Each scenario function runs in the host process."""

import multiprocessing
import os
import pickle
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from h3_core import CheckpointError, GenerationError, H3Error, InputError, Progress, Report, Request
from h3_engine.schema.events import DecodedFrames, TaskFinished
from h3_engine.schema.request import Shot
from h3_studio.booking import ZeroGpuExecutor
from tests.support.servers import wait_until
from tests.support.zerogpu_host import (
    LONG_STEP_COUNT,
    check_worker_lifecycle,
    kill_workers,
    make_executor,
    set_last_task_steps,
    skip_until,
    start_zerogpu_host,
)

THREE_WINDOWS = Request("A fox.", canvas="32x32", duration=5, steps=1, window_prompts=("Two.", "Three."))
FILM = (("A booked dawn.", "cut"), ("A booked noon.", "cut"), ("A booked dusk.", "continue"))
# What the worker raises, the expected message, and whether the worker stays warm.
WORKER_ERRORS = {
    "input": (InputError("Bad LoRA."), "^Bad LoRA.$", True),
    "generation": (GenerationError("Not finite."), "^Not finite.$", True),
    "checkpoint": (CheckpointError("Damaged weights."), "^Damaged weights.$", False),
    "out_of_memory": (torch.OutOfMemoryError("CUDA"), "smaller canvas", False),
    "bug": (KeyError("/a/private/path"), r"^The run failed on the GPU \(KeyError\); try again.$", False),
}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with start_zerogpu_host(tmp_path_factory.mktemp("zerogpu")) as host:
        yield host


def make_tiny_plan(model, seed=0):
    return model.plan(Request("A fox.", canvas="32x32", duration=2, steps=1, seed=seed))


def test_worker_lifecycle(host):
    check_worker_lifecycle(host)


def is_worker_reused_after_error(model, error_name):
    error, expected_message, _ = WORKER_ERRORS[error_name]

    def run_task(task, context):
        yield Progress("sample", os.getpid(), 0)
        if task.seed == 0:
            raise error

    executor = make_executor(model, run_task)
    events = executor.run_plan(make_tiny_plan(model, seed=0))
    worker_pid = next(events).done
    with pytest.raises(H3Error, match=expected_message):
        next(events)
    (event,) = executor.run_plan(make_tiny_plan(model, seed=1))
    return event.done == worker_pid


@pytest.mark.parametrize("error_name", WORKER_ERRORS)
def test_worker_error_is_translated(host, error_name):
    *_, expected_reuse = WORKER_ERRORS[error_name]
    assert host.run_scenario(is_worker_reused_after_error, error_name) == expected_reuse


def count_steps_after_cancel(model):
    last_step = multiprocessing.get_context("fork").RawValue("i", 0)

    def run_task(task, context):
        for event in model.run_task(task, context):
            if isinstance(event, Progress) and event.stage == "sample":
                if event.done == 2:  # the cancel arrives during this step
                    wait_until(lambda: list(Path(tempfile.gettempdir()).glob("h3-spool-*/stop")), 120)
                last_step.value = event.done
            yield event

    events = make_executor(model, run_task).run_plan(set_last_task_steps(make_tiny_plan(model), 50))
    skip_until(events, Progress("sample", 1, 50))
    events.close()
    return last_step.value - 1


def test_cancel_stops_worker_within_one_step(host):
    assert host.run_scenario(count_steps_after_cancel) <= 1


def read_steps_after_worker_finishes(model):
    has_finished = multiprocessing.get_context("fork").Event()

    def run_task(task, context):
        yield from (Progress("sample", step, 5) for step in range(1, 6))
        has_finished.set()

    events = make_executor(model, run_task).run_plan(make_tiny_plan(model))
    first_event = next(events)
    assert has_finished.wait(60)
    return [event.done for event in (first_event, *events)]


def test_slow_reader_does_not_block_worker(host):
    assert host.run_scenario(read_steps_after_worker_finishes) == [1, 2, 3, 4, 5]


def measure_pipe_traffic(model):
    """Send 124 frames at 1344x768. Returns the bytes of frames received, and the bytes sent through the pipe."""
    yuv = np.random.default_rng(0).integers(0, 256, (17, 1152, 1344), np.uint8)
    executor = make_executor(model, lambda task, context: (DecodedFrames(yuv[:count]) for count in [17] * 7 + [5]))
    call_worker, message_sizes = executor.call_worker, []

    def call_and_measure(call):
        for message in call_worker(call):
            message_sizes.append(len(pickle.dumps(message)))
            yield message

    executor.call_worker = call_and_measure
    events = list(executor.run_plan(make_tiny_plan(model)))
    assert np.array_equal(events[-1].yuv, yuv[:5])
    return sum(event.yuv.nbytes for event in events), sum(message_sizes)


def test_frames_bypass_the_pipe(host):
    """The messages fit the pipe's buffer, so a busy server process cannot block the worker while it writes one."""
    frame_bytes, pipe_bytes = host.run_scenario(measure_pipe_traffic)
    assert frame_bytes > 190e6
    assert 0 < pipe_bytes < 4096


def measure_resource_growth(model):
    """Return the growth of RSS in MB, file descriptors and threads over 200 requests, in the worst process.

    It compares minima over 40 requests, which a leak raises and the allocator's fluctuation does not.
    """
    executor, samples = ZeroGpuExecutor(model), []
    for seed in range(200):
        assert list(executor.run_plan(make_tiny_plan(model, seed)))
        processes = [psutil.Process(), *(psutil.Process(child.pid) for child in multiprocessing.active_children())]
        samples.append([(each.memory_info().rss / 1e6, each.num_fds(), each.num_threads()) for each in processes])
    return (np.min(samples[-40:], 0) - np.min(samples[10:50], 0)).max(0).tolist()


def test_200_requests_leak_nothing(host):
    megabytes, descriptor_count, thread_count = host.run_scenario(measure_resource_growth)
    assert megabytes < 80
    assert descriptor_count < 10
    assert thread_count < 5


def run_windows_on_workers(model):
    """Compare the frames with those of an in-process run. Returns the estimated booking."""
    plan = model.plan(THREE_WINDOWS)
    estimated_seconds = model.estimate(plan).booking
    events = list(ZeroGpuExecutor(model).run_plan(plan, previews=True))
    assert model.engine.latent_rgb_factors is not None  # returned by the worker, so it is fitted only once
    assert [event.part for event in events if isinstance(event, Progress) and event.preview is not None] == [1, 2, 3]

    # In a worker as well: once torch's thread pool has started in this process, a forked child can deadlock.
    def run_plan_in_one_process(task, context):
        yield from (event for event in model.run(plan) if isinstance(event, DecodedFrames))

    reference_events = make_executor(model, run_plan_in_one_process).run_plan(make_tiny_plan(model))
    actual, expected = (
        np.concatenate([event.yuv for event in run if isinstance(event, DecodedFrames)])
        for run in (events, reference_events)
    )
    assert np.array_equal(actual, expected)
    return estimated_seconds


def test_windows_share_one_booking(host):
    estimated_seconds = host.run_scenario(run_windows_on_workers)
    assert [booking.seconds for booking in host.scheduler.bookings[:-1]] == [estimated_seconds]


def run_storyboard_on_workers(model):
    """Run a film, then again with other first and last shots. Returns which shots the second run had cached."""
    shots = [Shot(prompt, 2, transition=transition) for prompt, transition in FILM]
    for seed in (1, 2):
        seeded_shots = (replace(shots[0], seed=seed), shots[1], replace(shots[2], seed=seed))
        plan = model.plan(Request(canvas="32x32", steps=1, storyboard=seeded_shots))
        finished = [event for event in ZeroGpuExecutor(model).run_plan(plan) if isinstance(event, TaskFinished)]
    return [event.cached for event in finished]


def test_shot_that_continues_cached_shot_starts_new_booking(host):
    assert host.run_scenario(run_storyboard_on_workers) == [False, True, False]
    assert len(host.scheduler.bookings) == 1 + 2


def count_frames_after_kill_in_third_window(model):
    plan = set_last_task_steps(model.plan(THREE_WINDOWS), LONG_STEP_COUNT)
    output_path = Path(tempfile.gettempdir(), "partial.mp4")
    outputs = model.write(plan, ZeroGpuExecutor(model).run_plan(plan), output_path)
    skip_until(outputs, Progress("sample", 1, LONG_STEP_COUNT, 3, 3))
    kill_workers()
    report = next(event for event in outputs if isinstance(event, Report))
    with pytest.raises(GenerationError, match=r"ZeroGPU stopped the run.*first 2 of 3 windows are kept"):
        next(outputs)
    assert output_path.stat().st_size
    return report.frames


def test_killed_worker_loses_only_its_window(host):
    assert host.run_scenario(count_frames_after_kill_in_third_window) == 85
