"""Two CPU workers on a private Ray cluster. The tests share it, and run in order."""

import ipaddress
import os
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import psutil
import pytest

from h3_core import GenerationError, Lora, Progress, Request, StreamRequest
from h3_engine.planning.stream import send_prompt
from h3_engine.schema.events import DecodedFrames, Latents, PromptApplied
from h3_studio.workers.ray_cluster import connect_to_ray
from tests.support.checkpoints import make_environment
from tests.support.servers import wait_until, write_test_lora
from tests.support.zerogpu_host import set_last_task_steps

REQUEST = Request("A fox.", canvas="32x32", duration=2, steps=1, seed=1)
STEP_COUNT = 200  # enough for a worker to be still running when it is killed


@pytest.fixture(scope="module")
def executor(model):
    # At Ray's default niceness, the other tests' processes would starve the workers.
    environment = make_environment(RAY_ADDRESS="", OMP_NUM_THREADS=1, RAY_worker_niceness=0)
    with patch.dict(os.environ, environment, clear=True), connect_to_ray():
        from h3_studio.workers.ray_executor import RayExecutor

        executor = RayExecutor(model, 2)
        yield executor
        executor.close()


def list_ray_processes():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != "zombie" and "ray" in " ".join(child.cmdline()[:3])]


def kill_busy_worker():
    (worker,) = [process for process in list_ray_processes() if "RayWorker.run_task" in process.cmdline()[0]]
    worker.kill()


def test_cluster_listens_only_on_loopback(executor):
    connections = [each for process in (psutil.Process(), *list_ray_processes()) for each in process.net_connections()]
    addresses = [ipaddress.ip_address(each.laddr.ip) for each in connections if each.status == "LISTEN"]
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses), addresses
    assert not [process for process in list_ray_processes() if "dashboard.py" in " ".join(process.cmdline())]


def test_second_job_runs_beside_first_and_matches_local_run(executor, model, tmp_path):
    first_run = executor.run_plan(model.plan(REQUEST))
    next(first_run)  # holds one worker until it is closed
    lora = Lora(write_test_lora(tmp_path / "style.safetensors"))
    plan = model.plan(replace(REQUEST, duration=4, window_prompts=("A den.",), loras=(lora,)))
    actual, expected = (
        np.concatenate([event.video for event in events if isinstance(event, Latents)], axis=2)
        for events in (executor.run_plan(plan), model.run(plan))
    )
    first_run.close()
    np.testing.assert_allclose(actual, expected, atol=1e-3)  # the thread counts differ


def test_stream_receives_live_prompt(executor, model, tmp_path):
    plan = model.plan(StreamRequest("A fox.", canvas="32x32", duration=600, steps=1))
    send_prompt(plan, model.checkpoint, "Rain.", tmp_path / "prompt")
    events = executor.run_plan(plan, prompt_channel=tmp_path / "prompt")
    assert next(event for event in events if isinstance(event, PromptApplied)).prompt == "Rain."
    events.close()


def count_frames_despite_kills(executor, model, kill_count):
    """Generate two variations, killing the worker in the second. Returns the number of frames received."""
    plan = set_last_task_steps(model.plan(replace(REQUEST, variations=2)), STEP_COUNT)
    frame_count = 0
    for event in executor.run_plan(plan):
        frame_count += len(event.yuv) if isinstance(event, DecodedFrames) else 0
        if event == Progress("sample", 1, STEP_COUNT, 2, 2) and (kill_count := kill_count - 1) >= 0:
            kill_busy_worker()
    return frame_count


def test_dead_workers_job_runs_again(executor, model):
    assert count_frames_despite_kills(executor, model, kill_count=1) == 2 * 56


def test_job_fails_when_replacement_dies_too(executor, model):
    wait_until(lambda: executor.count_live_workers() == 2, 300)
    executor.close()  # so that no more workers are started
    with pytest.raises(GenerationError, match="Two workers died"):
        count_frames_despite_kills(executor, model, kill_count=2)
    assert executor.count_live_workers() == 0
