"""ZeroGPU workers on a real GPU, with only the scheduler mocked."""

import time

import pytest
import torch

import h3_core
from tests.support.servers import run_server, submit_until_sampling, wait_until
from tests.support.zerogpu import MockScheduler
from tests.support.zerogpu_host import check_worker_lifecycle, start_zerogpu_host


@pytest.fixture
def gpu_uuid():
    return f"GPU-{torch.cuda.get_device_properties(0).uuid}"


def test_worker_lifecycle(tmp_path, gpu_uuid):
    with start_zerogpu_host(tmp_path, gpu_uuid, H3_QUANT="int8") as host:
        check_worker_lifecycle(host)


def generate_compiled(client, label, **options):
    start_time = time.perf_counter()
    _, report, _ = client.predict(label, api_name="/generate", steps=8, **options)
    print(f"{label}: {time.perf_counter() - start_time:.2f} s; {report['seconds']}, {report['stage_seconds']}")
    assert report["compiled"]


def stream_compiled(client, label):
    start_time, job = time.perf_counter(), client.submit(label, None, 6, api_name="/stream")
    arrival_times = []
    while len(arrival_times) < 9:  # poll, because iterating over a job delays its outputs
        wait_until(lambda: len(job.outputs()) > len(arrival_times))
        arrival_times.append(round(time.perf_counter() - start_time, 2))
    print(f"{label}: segments at {arrival_times} s")
    assert job.result()[1]["compiled"]


def test_released_sizes_run_compiled(tmp_path, gpu_uuid):
    """Uses the package that `h3 bench` built. With -s it prints the client's latency beside the reported run time."""
    cache = h3_core.read_settings().cache
    if not list(cache.glob("packages/fused-int8/**/manifest.json")):
        pytest.skip("needs the package of `h3 bench`")
    variables = {"H3_MODEL_REPO": "random", "H3_QUANT": "int8", "H3_CACHE": cache, "H3_AOTI": 1}
    variables["TRITON_CACHE_DIR"] = tmp_path / "triton"
    with (
        MockScheduler(gpu_uuid) as scheduler,
        run_server(tmp_path, **scheduler.prepare_environment(tmp_path), **variables) as server,
    ):
        client, small = server.create_client(), {"canvas": "512x288", "duration": 2}
        generate_compiled(client, "cold, small", **small)
        generate_compiled(client, "warm, small", **small)
        generate_compiled(client, "warm, the default size")
        stream_compiled(client, "first stream")
        stream_compiled(client, "second stream")
        submit_until_sampling(client, duration=2).cancel()
        wait_until(lambda: scheduler.bookings[-1].failed is False)
        generate_compiled(client, "after a cancel", **small)
        assert [booking.is_warm for booking in scheduler.bookings] == [False] + [True] * 6
    assert not list((tmp_path / "triton").rglob("_h3_gemm_kernel.cubin"))
