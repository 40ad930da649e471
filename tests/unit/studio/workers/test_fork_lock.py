import subprocess
import sys

from tests.support.cache import REPO_ROOT

CONCURRENT_FORKS_SCRIPT = """
import gc, os, threading, time, weakref
from concurrent.futures import ThreadPoolExecutor

is_forking = threading.Event()

def prolong_fork():
    is_forking.set()
    time.sleep(0.2)  # only widens the overlap; with the lock, the result does not depend on it

os.register_at_fork(before=prolong_fork)  # runs after filelock's hook
import filelock
from h3_studio.workers.fork_lock import install_fork_lock

def fork_child(is_second):
    if is_second:
        is_forking.wait()
    if (pid := os.fork()) == 0:
        gc.collect()
        os._exit(7 if garbage_ref() else 1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

gc.disable()
garbage = threading.Event()
garbage.cycle, garbage_ref = garbage, weakref.ref(garbage)
del garbage
install_fork_lock()
print(list(ThreadPoolExecutor(2).map(fork_child, (False, True))))
"""


def test_concurrent_forks_succeed_and_keep_the_parents_garbage():
    command = [sys.executable, "-c", CONCURRENT_FORKS_SCRIPT]
    result = subprocess.run(command, cwd=REPO_ROOT, capture_output=True, text=True, timeout=60)
    assert result.stdout == "[7, 7]\n", result.stderr
