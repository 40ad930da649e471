"""A subprocess in ZeroGPU mode that runs test scenarios on request, so that they share one import of torch.

A scenario is a module-level function that takes the loaded model and returns JSON. It creates its own executor, and its
workers are killed afterwards, so scenarios are independent.
"""

import copy
import faulthandler
import importlib
import json
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest

from h3_core import GenerationError, Progress, Request, load
from h3_engine.schema.events import DecodedFrames
from h3_studio.booking import ZeroGpuExecutor
from tests.support.cache import REPO_ROOT
from tests.support.checkpoints import make_environment
from tests.support.zerogpu import MockScheduler

SCENARIO_TIMEOUT_SECONDS = 300
LONG_STEP_COUNT = 2000


@dataclass(frozen=True)
class ZeroGpuHost:
    process: subprocess.Popen
    scheduler: MockScheduler

    def run_scenario(self, scenario, *arguments):
        """Return `scenario(model, *arguments)`. Afterwards `scheduler.bookings` holds only its bookings."""
        self.scheduler.reset()
        print(json.dumps([scenario.__module__, scenario.__name__, arguments]), file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], SCENARIO_TIMEOUT_SECONDS)[0]:
            for process in (*psutil.Process(self.process.pid).children(), self.process):
                process.send_signal(signal.SIGUSR1)
                time.sleep(1)  # for the stack dump
                process.kill()
            pytest.fail(f"{scenario.__name__} timed out; stderr has the stack of every thread")
        line = self.process.stdout.readline()
        assert line, "the host process exited; see its stderr"
        response = json.loads(line)
        assert "traceback" not in response, response["traceback"]
        return response["result"]


@contextmanager
def start_zerogpu_host(directory, gpu_uuid=None, **variables):
    (directory / "tmp").mkdir()
    script = (
        "import spaces, tests.support.script as script; script.import_libraries()\n"  # `spaces` must precede torch
        f"import {__name__} as host; host.serve_scenarios()"
    )
    with MockScheduler(gpu_uuid) as scheduler:
        environment = make_environment(**scheduler.prepare_environment(directory), **variables)
        command, pipes = (
            [sys.executable, "-c", script, directory / "tmp"],
            {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
        )
        with subprocess.Popen(command, cwd=REPO_ROOT, env=environment, text=True, **pipes) as process:
            try:
                yield ZeroGpuHost(process, scheduler)
                process.stdin.close()
                assert process.wait(60) == 0
            finally:
                process.kill()


def serve_scenarios():
    """As in the app, load the model on the main thread, under `spaces`' CUDA emulation, and run requests on others."""
    import spaces.zero

    faulthandler.register(signal.SIGUSR1)  # workers inherit it
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep the libraries' output out of the responses
    model = load()
    tempfile.tempdir = sys.argv[1]
    ZeroGpuExecutor(model)  # `spaces` reports its startup only if a function is decorated
    spaces.zero.startup()
    for line in sys.stdin:
        module_name, function_name, arguments = json.loads(line)
        try:
            scenario = getattr(importlib.import_module(module_name), function_name)
            with ThreadPoolExecutor(1) as pool:
                response = {"result": pool.submit(scenario, model, *arguments).result()}
            assert not list(Path(tempfile.tempdir).glob("h3-spool-*"))
        except BaseException:  # pytest's failures are not Exceptions
            response = {"traceback": traceback.format_exc()}
        kill_workers()
        print(json.dumps(response), file=responses, flush=True)


def kill_workers():
    for worker in multiprocessing.active_children():
        worker.kill()  # one that has used CUDA may survive SIGTERM


def make_executor(model, run_task):
    """Return an executor whose workers call `run_task(task, context)` instead of `Model.run_task`."""
    patched_model = copy.copy(model)
    object.__setattr__(patched_model, "run_task", run_task)
    return ZeroGpuExecutor(patched_model)


def set_last_task_steps(plan, step_count):
    """Return `plan` with `step_count` steps in its last task, which may exceed a request's limit."""
    *earlier_tasks, task = plan.tasks
    return replace(plan, tasks=(*earlier_tasks, replace(task, sampling=replace(task.sampling, steps=step_count))))


def skip_until(events, expected):
    next(event for event in events if event == expected)


def run_worker_lifecycle(model):
    """Generate on a cold worker, on a warm one, after a cancel and after a kill. Returns the cancelled run's steps."""
    plan = model.plan(Request("A fox.", canvas="64x64", duration=2, steps=2, seed=1))
    last_step = multiprocessing.get_context("fork").RawValue("i", 0)

    def run_task(task, context):
        for event in model.run_task(task, context):
            if isinstance(event, Progress) and event.stage == "sample":
                last_step.value = event.done
            yield event

    def generate_frames():
        chunks = [event.yuv for event in executor.run_plan(plan) if isinstance(event, DecodedFrames)]
        assert sum(map(len, chunks)) == plan.output.num_frames
        return b"".join(chunk.tobytes() for chunk in chunks)

    def start_long_run():
        events = executor.run_plan(set_last_task_steps(plan, LONG_STEP_COUNT))
        skip_until(events, Progress("sample", 1, LONG_STEP_COUNT))
        return events

    executor = make_executor(model, run_task)
    expected = generate_frames()
    assert generate_frames() == expected
    assert not plan.tasks[0].prompt_inputs.token_ids.is_shared()  # nothing went through /dev/shm

    start_long_run().close()
    cancelled_step_count = last_step.value
    assert generate_frames() == expected

    events = start_long_run()
    kill_workers()
    with pytest.raises(GenerationError, match="ZeroGPU stopped the run"):
        list(events)
    assert generate_frames() == expected
    return cancelled_step_count


def check_worker_lifecycle(host):
    assert host.run_scenario(run_worker_lifecycle) < LONG_STEP_COUNT
    assert host.scheduler.has_startup_report
    assert [booking.is_warm for booking in host.scheduler.bookings] == [False, True, True, True, True, False]
    assert [booking.failed for booking in host.scheduler.bookings] == [False, False, False, False, True, False]
