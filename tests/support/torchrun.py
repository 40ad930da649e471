"""Launches the real torchrun with gloo ranks on the loopback interface."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from tests.support.cache import REPO_ROOT

TIMEOUT_SECONDS = 600


@contextmanager
def start_torchrun(*arguments, env=None, cwd=None, world_size=2, gpus=False):
    """Yield torchrun's process, with text pipes. All processes of the job are killed on exit."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *map(str, arguments)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    overrides = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(REPO_ROOT)}
    overrides |= {"NCCL_SOCKET_IFNAME": loopback} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**(env or os.environ), **overrides}, cwd=cwd, **pipes) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in psutil.Process(job.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                job.kill()


def wait_for_job(job):
    """Wait for the job to exit. Raise after TIMEOUT_SECONDS."""
    out, err = job.communicate(timeout=TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def run_torchrun(*arguments, **options):
    with start_torchrun(*arguments, **options) as job:
        return wait_for_job(job)


def get_rank_processes(job):
    """Return the processes of the ranks that have started, in rank order."""
    return sorted(psutil.Process(job.pid).children(), key=lambda process: int(process.environ()["RANK"]))


def get_failed_exit_code(result):
    """Return the exit code (or negated signal) of the first rank that failed. torchrun itself always exits with 1."""
    return int(re.search(r"Root Cause.*?exitcode\s*: (-?\d+)", result.stderr, re.DOTALL)[1])
