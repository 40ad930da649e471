"""A mock of ZeroGPU's scheduler on loopback, which the real `spaces` package runs against.

    with MockScheduler() as scheduler, run_server(directory, **scheduler.prepare_environment(directory)) as server: ...

Like the platform, it kills a worker that failed or whose GPU was assigned to someone else.
"""

import base64
import itertools
import json
import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tests.support.cache import REPO_ROOT
from tests.support.hub import HubResponse, MockHub

# Applies to the first Python process with these variables, and not to the processes that it starts.
_CPU_ONLY_SITECUSTOMIZE = """
import os

if not os.environ.get("ZEROGPU_PATCHED_FOR_CPU"):
    os.environ["ZEROGPU_PATCHED_FOR_CPU"] = "1"
    import tests  # tunes the garbage collector for the imports
    import spaces.zero.torch
    import torch

    spaces.zero.torch.init = lambda uuid: None
    spaces.zero.torch.move = lambda callback=None: None
    torch.cuda.is_available = lambda: False
"""


@dataclass
class Booking:
    seconds: int
    size: str | None
    user_token: str | None  # the X-IP-Token header
    gpu_index: int
    is_warm: bool
    failed: bool | None = None  # None until it is released


class MockScheduler(MockHub):
    """Also a mock Hub, so that one address serves both."""

    routes = (
        ("POST", "/startup-report", "handle_startup_report"),
        ("POST", "/schedule", "handle_schedule"),
        ("POST", "/allow", "handle_allow"),
        ("POST", "/release", "handle_release"),
        *MockHub.routes,
    )

    def __init__(self, gpu_uuid=None):
        """With a real `gpu_uuid`, nothing in `spaces` is patched."""
        super().__init__()
        self.gpu_uuid, self.has_startup_report = gpu_uuid, False
        self.remaining_quota = {}  # seconds by user token; other users have no limit
        self.max_booking_quota = 2400  # quota seconds of one booking
        self.remaining_runs = {}  # by user token; other users have no limit
        self.token_lifetimes = {}  # by user token: the number of bookings after which it has expired
        self.keep_warm = True
        self.bookings = []
        self._workers = {}  # processes by GPU index
        self._schedule_lock = threading.Lock()

    def __exit__(self, *exc_info):
        self.reset()
        super().__exit__(*exc_info)

    def prepare_environment(self, directory):
        """Write the support files to `directory`, and return the variables that put a process in ZeroGPU mode."""
        (directory / "cgroup").write_text("0::/space\n")
        if not self.gpu_uuid:
            (directory / "sitecustomize.py").write_text(_CPU_ONLY_SITECUSTOMIZE)
        return {
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": self.endpoint,
            "ZEROGPU_OFFLOAD_DIR": directory / "offload",
            "ZEROGPU_MMAP_AUTOPRUNE_PATTERN": directory / "nothing",
            "ZEROGPU_PROC_SELF_CGROUP_PATH": directory / "cgroup",
            "PYTHONPATH": os.pathsep.join([str(directory), str(REPO_ROOT), *sys.path]),
        }

    def kill_worker(self, gpu_index):
        if worker := self._workers.pop(gpu_index, None):
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def reset(self):
        """Kill all workers and forget their bookings."""
        for gpu_index in list(self._workers):
            self.kill_worker(gpu_index)
        self.bookings = []

    def handle_startup_report(self, request):
        self.has_startup_report = True
        return {}

    def handle_schedule(self, request):
        query = {name: values[0] for name, values in request.query.items()}
        seconds, size, user_token = int(query["durationSeconds"]), query.get("gpuSize"), query.get("token")
        required = seconds * (2 if size == "xlarge" else 1)
        remaining = self.remaining_quota.get(user_token, self.max_booking_quota)
        if self.token_lifetimes.get(user_token) == 0:
            return HubResponse(401, b"{}", {"Content-Type": "application/json"})
        if self.remaining_runs.get(user_token) == 0:
            return _make_refusal(remaining, wait_seconds=0)
        if required > min(remaining, self.max_booking_quota):
            return _make_refusal(remaining, wait_seconds=-1 if required > self.max_booking_quota else 3723)
        for counts in (self.remaining_runs, self.token_lifetimes):
            if user_token in counts:
                counts[user_token] -= 1
        with self._schedule_lock:
            busy_indices = {booking.gpu_index for booking in self.bookings if booking.failed is None}
            gpu_index = next(index for index in itertools.count() if index not in busy_indices)
            if not self.keep_warm:
                self.kill_worker(gpu_index)
            is_warm = gpu_index in self._workers
            self.bookings.append(Booking(seconds, size, user_token, gpu_index, is_warm))
            token = str(len(self.bookings) - 1)
        uuid = self.gpu_uuid or "GPU-none"
        return {"idle": is_warm, "nvidiaIndex": gpu_index, "nvidiaUUID": uuid, "allowToken": token}

    def handle_allow(self, request):
        self._workers[self._get_booking(request).gpu_index] = psutil.Process(int(request.query["pid"][0]))
        return {}

    def handle_release(self, request):
        booking, failed = self._get_booking(request), request.query["fail"] == ["true"]
        if failed:
            self.kill_worker(booking.gpu_index)
        booking.failed = failed
        return {}

    def _get_booking(self, request):
        return self.bookings[int(request.query["allowToken"][0])]


def _make_refusal(remaining_quota, wait_seconds):
    """A negative wait means that the booking is too long, and a wait of 0 that the day's runs are used up."""
    body = {"left": remaining_quota, "wait": wait_seconds}
    return HubResponse(429, json.dumps(body).encode(), {"Content-Type": "application/json"})


def make_user_headers(name):
    """Return the header with which the platform tells a Space whose quota to charge."""
    return {"x-ip-token": f"head.{base64.urlsafe_b64encode(json.dumps({'user': name}).encode()).decode()}.signed"}
