"""Runs a maintainer's action on its own thread, so that it and its log outlive the connection that started it."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator

from h3_engine.errors import H3Error
from h3_studio.api.gradio_compat import copy_detached_context
from spaces_constant_binding_patch import PackageError

_POLL_INTERVAL_SECONDS = 0.1

logger = logging.getLogger(__name__)


class BackgroundAction:
    """Runs one action at a time, and keeps the log of the latest."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._error: str | None = None
        self._running_lock = threading.Lock()

    def start_action(self, action: Callable[[], Iterator[str]]) -> None:
        """Call this inside the Gradio handler, whose request determines whose ZeroGPU quota is charged."""
        if not self._running_lock.acquire(blocking=False):
            raise H3Error("This tab's previous action is still running; wait until its log ends.")
        self._lines, self._error = [], None
        run_in_context = copy_detached_context().run
        threading.Thread(target=run_in_context, args=(self._run_action, action), name="admin", daemon=True).start()

    async def iter_log(self) -> AsyncIterator[list[str]]:
        """Yield the lines so far after each new one, until the action ends. Then raise its error if it has one."""
        lines, line_count = self._lines, 0
        while True:
            is_running = self._running_lock.locked()
            while line_count < len(lines):
                line_count += 1
                yield lines[:line_count]
            if not is_running:
                break
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if self._error is not None:
            raise H3Error(self._error)

    def _run_action(self, action: Callable[[], Iterator[str]]) -> None:
        try:
            for line in action():
                self._lines.append(line)
        except (H3Error, PackageError) as error:
            self._error = str(error)
        except Exception as error:  # its message may contain paths or secrets, so only the server's log gets it
            logger.exception("A maintainer's action failed.")
            self._error = f"The action failed with {type(error).__name__}; see the server's log."
        finally:
            self._running_lock.release()
