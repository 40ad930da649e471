"""Where a server keeps its job database and files, and the removal of what dead servers left behind.

    H3_CACHE/servers/PORT/jobs.sqlite
    H3_CACHE/servers/PORT/files -> the file store's root, h3-studio-RANDOM, beside it or in GRADIO_TEMP_DIR

A running server holds a lock on both directories, which the operating system releases when the process dies.
"""

import fcntl
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from h3_engine.settings import Settings
from h3_engine.utils.disk_cache import delete_entry, list_entries
from h3_studio.service.storage import ROOT_PREFIX

_DATABASE_NAME, _ROOT_LINK_NAME = "jobs.sqlite", "files"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerDirectory:
    file_root: Path
    database_path: Path | None  # None if jobs are not recovered after a restart
    settings: Settings
    temp_directory: Path  # where other servers' roots may be

    def remove_abandoned_files(self) -> None:
        """Delete the files and job databases of servers that are not running, once `keep_seconds` have passed."""
        servers_directory = _get_servers_directory(self.settings)
        roots = [*self.temp_directory.glob(f"{ROOT_PREFIX}*"), *servers_directory.glob(f"*/{_ROOT_LINK_NAME}")]
        for root in roots:
            with suppress(OSError), _lock_directory(root):  # raises if its server is running
                is_expired = self._is_expired(root.stat().st_mtime)
                for entry in list_entries(root):
                    if self._is_expired(entry.last_used):
                        delete_entry(entry.path)
                if is_expired:
                    root.resolve().rmdir()  # raises unless it is empty
        for directory in servers_directory.glob("*"):
            with suppress(OSError):
                has_files = (directory / _ROOT_LINK_NAME).exists()
                if not has_files and self._is_expired((directory / _DATABASE_NAME).stat().st_mtime):
                    with _lock_directory(directory):
                        delete_entry(directory)

    def _is_expired(self, last_used: float) -> bool:
        return time.time() - last_used > self.settings.keep_seconds


@contextmanager
def open_server_directory(settings: Settings, name: str | None, root_parent: Path | None) -> Iterator[ServerDirectory]:
    """Lock the directory `name`, with whatever an earlier server left in it. Without a name, use a temporary one.

    On exit, the directory and its files are removed unless it holds a job database.
    """
    temp_directory = root_parent or Path(tempfile.gettempdir())
    with ExitStack() as stack:
        state_directory = None if name is None else _lock_state_directory(settings, name, stack)
        if state_directory is None:
            root = _create_root(temp_directory)
            stack.callback(delete_entry, root)
        else:
            root = _find_root(state_directory, root_parent or state_directory)
            stack.callback(_remove_if_unused, state_directory, root)
        stack.enter_context(_lock_directory(root, wait=True))
        yield ServerDirectory(root, state_directory and state_directory / _DATABASE_NAME, settings, temp_directory)


def _get_servers_directory(settings: Settings) -> Path:
    return settings.cache / "servers"


@contextmanager
def _lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """Raise BlockingIOError if another server holds the lock, and PermissionError for another user's directory."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if os.fstat(descriptor).st_uid != os.getuid():
            raise PermissionError(f"{directory} belongs to another user")
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def _lock_state_directory(settings: Settings, name: str, stack: ExitStack) -> Path | None:
    """Lock `name` or, if another server has it, `name`-2 and so on. Return None if the cache is not writable."""
    for number in itertools.count(1):
        directory = _get_servers_directory(settings) / (name if number == 1 else f"{name}-{number}")
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(_lock_directory(directory))
            (directory / _DATABASE_NAME).touch()
            return directory
        except BlockingIOError:
            continue
        except OSError as error:
            logger.warning("Jobs will not survive a restart, because %s is not writable (%s).", directory, error)
            break
    return None


def _create_root(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=ROOT_PREFIX, dir=parent)).resolve()


def _find_root(state_directory: Path, parent: Path) -> Path:
    """Return the previous server's root, to which its job records refer, or else a new one in `parent`."""
    link = state_directory / _ROOT_LINK_NAME
    if not link.is_dir() or link.stat().st_uid != os.getuid():
        link.unlink(missing_ok=True)
        link.symlink_to(_create_root(parent))
    return link.resolve()


def _remove_if_unused(state_directory: Path, root: Path) -> None:
    database_path = state_directory / _DATABASE_NAME
    if not database_path.exists() or database_path.stat().st_size == 0:
        delete_entry(root)
        delete_entry(state_directory)
