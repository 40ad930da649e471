"""Makes `os.fork` safe in a server with threads, where any request may start a cold ZeroGPU worker."""

import gc
import os
import threading


def install_fork_lock() -> None:
    """Replace `os.fork` with a wrapper that holds a process-wide lock.

    Once `filelock` is imported, `os.fork` raises if another thread is forking. That check runs before the
    `os.register_at_fork` hooks, so a lock acquired in a hook would be too late. Remove the lock when `filelock`
    allows concurrent forks or `spaces` serializes its own.
    """
    original_fork = os.fork
    lock = threading.Lock()

    def fork_with_lock() -> int:
        with lock:  # the child also exits this block, which releases its copy of the lock
            pid = original_fork()
        if pid == 0:
            # The parent's garbage may hold the x264 encoder of a failed request. Closing it here would join threads
            # that exist only in the parent, which hangs or crashes.
            gc.freeze()
        return pid

    os.fork = fork_with_lock
