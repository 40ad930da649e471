"""A load test of the job API: many clients on loopback, each of which checks that it gets its own results.

python -m benchmarks.load --clients 50 --jobs 500 --workers 2
"""

import argparse
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from h3_engine.errors import H3Error
from h3_engine.media.mp4_metadata import read_settings

REQUEST = {"canvas": "32x32", "duration": 2, "steps": 1}
KEEP_SECONDS = 30  # short, so that the run reaches the steady state in which results expire as fast as they are made
_SAMPLE_COUNT = 10


def run_clients(
    url: str,
    client_count: int,
    job_count: int,
    timeout_seconds: float,
    poll_seconds: float = 1.0,
    on_finish: Callable[[], None] = lambda: None,
) -> list[int]:
    """Run `job_count` jobs whose seeds are their indices. Return the seed that is stored in each job's mp4."""
    deadline, stored_seeds = time.monotonic() + timeout_seconds, [-1] * job_count
    ssl_context = ssl.create_default_context()  # shared, since each client would load the certificates again

    def wait_before_retry() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the jobs did not finish within {timeout_seconds} s")
        time.sleep(poll_seconds)

    def run_client(index: int) -> None:
        headers = {"X-Forwarded-For": f"client-{index}"}  # as from a proxy on loopback, so each has its own share
        with (
            httpx.Client(base_url=url, headers=headers, timeout=timeout_seconds, verify=ssl_context) as client,
            tempfile.NamedTemporaryFile(suffix=".mp4") as file,
        ):
            for seed in range(index, job_count, client_count):
                body = REQUEST | {"prompt": f"Fox {seed}.", "seed": seed}
                while (response := client.post("/v1/videos", json=body)).status_code == 429:
                    wait_before_retry()
                path = f"/v1/videos/{response.raise_for_status().json()['id']}"
                while (video := client.get(path).raise_for_status().json())["completed_at"] is None:
                    wait_before_retry()
                if (video["status"], video["prompt"]) != ("completed", body["prompt"]):
                    raise RuntimeError(f"job {seed} ended as {video}")
                Path(file.name).write_bytes(client.get(f"{path}/content").raise_for_status().content)
                stored_seeds[seed] = read_settings(file.name)["seed"]
                on_finish()

    with ThreadPoolExecutor(client_count) as pool:
        list(pool.map(run_client, range(client_count)))
    return stored_seeds


def read_metrics(url: str, headers: dict[str, str] | None = None) -> dict[str, float]:
    """Return each sample's value by its name, followed by its label values."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", headers=headers, timeout=60).text)
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


@contextmanager
def run_server(
    variables: Mapping[str, str], timeout_seconds: float, worker_count: int | None = None, log_path: Path | None = None
) -> Iterator[tuple[str, int]]:
    """Run `h3 serve` on a free loopback port. Yield its URL and process id once it has loaded the model."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "h3_studio", "serve", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", str(worker_count)] if worker_count else []
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + timeout_seconds
    with (
        log_path.open("w") if log_path else nullcontext() as log,
        subprocess.Popen(command, env={**os.environ, **variables}, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    httpx.get(f"{url}/health", trust_env=False).raise_for_status()
                    break
                time.sleep(0.5)
            else:
                raise H3Error(f"The server did not start: {log_path.read_text()[-1500:] if log_path else 'see above'}")
            yield url, process.pid
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--workers", type=int, help="Ray workers. Default: none, so jobs run in the server process.")
    parser.add_argument("--timeout", type=float, default=900, help="Seconds, for the start and for all jobs.")
    args = parser.parse_args()
    variables = {"H3_MODEL_REPO": "miniature", "H3_KEEP_SECONDS": str(KEEP_SECONDS), "H3_QUEUE_SIZE": str(args.clients)}
    with run_server(variables | {"H3_API_KEY": "", "RAY_ADDRESS": ""}, args.timeout, args.workers) as (url, pid):
        server, counter, start_time = psutil.Process(pid), iter(range(1, args.jobs + 1)), time.monotonic()

        def print_sample() -> None:
            if (count := next(counter)) % max(1, args.jobs // _SAMPLE_COUNT) == 0:
                child_bytes = sum(child.memory_info().rss for child in server.children(recursive=True))
                stored_bytes, seconds = read_metrics(url)["h3_stored_bytes"], time.monotonic() - start_time
                memory = f"server {server.memory_info().rss / 1e6:.0f} MB, its children {child_bytes / 1e6:.0f} MB"
                print(f"{count:4} jobs, {seconds:4.0f} s: {memory}, files {stored_bytes / 1e6:.1f} MB", flush=True)

        seeds = run_clients(url, args.clients, args.jobs, args.timeout, on_finish=print_sample)
    wrong_count = sum(seed != index for index, seed in enumerate(seeds))
    print(f"{args.jobs - wrong_count} of {args.jobs} jobs returned their own mp4.")
    raise SystemExit(bool(wrong_count))


if __name__ == "__main__":
    main()
