"""Paths and build results that all xdist workers and subprocesses of one test run share."""

import atexit
import fcntl
import os
import shutil
import tempfile
import uuid
from functools import cache
from pathlib import Path

from filelock import FileLock

REPO_ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = REPO_ROOT.parent / "shared" / "data"


@cache
def get_run_directory():
    """Return the temporary directory of this test run. The last process that uses it deletes it."""
    run_id = os.environ.setdefault("TEST_RUN_ID", os.environ.get("PYTEST_XDIST_TESTRUNUID") or uuid.uuid4().hex)
    directory = Path(tempfile.gettempdir()).resolve() / f"h3-tests-{run_id}"
    directory.mkdir(exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    atexit.register(_delete_if_unused, directory, descriptor, os.getpid())
    return directory


def _delete_if_unused(directory, descriptor, owner_pid):
    if os.getpid() == owner_pid:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        shutil.rmtree(directory, ignore_errors=True)


def build_once(name, build):
    """Return the directory `name`, which `build(directory)` fills once per test run. Other callers wait for it."""
    directory = get_run_directory() / "builds" / name
    complete_marker = directory.with_name(f"{name}.complete")
    directory.parent.mkdir(exist_ok=True)
    with FileLock(directory.with_name(f"{name}.lock")):
        if not complete_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            build(directory)
            complete_marker.touch()
    return directory
