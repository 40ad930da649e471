"""A full disk, a read-only directory and a damaged file, without mounting anything."""

import errno
import os
import resource
import sys
from contextlib import contextmanager
from functools import cache

_WRITE_EVENTS = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.utime", "os.link", "os.truncate"}
_read_only_prefixes = []


@contextmanager
def limit_file_size(max_bytes):
    """Make writes fail partway, as they do on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@contextmanager
def make_read_only(directory):
    """Fail Python's writes below `directory`. Permissions would not stop root."""
    _add_audit_hook()
    _read_only_prefixes.append(f"{directory}/")
    try:
        yield
    finally:
        _read_only_prefixes.pop()


@cache
def _add_audit_hook():
    def reject_write(event, arguments):
        if not _read_only_prefixes:
            return
        is_write = event in _WRITE_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_write and str(arguments[0]).startswith(tuple(_read_only_prefixes)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(arguments[0]))

    sys.addaudithook(reject_write)


def zero_second_half(path, keep_mtime=False):
    stat = path.stat()
    with path.open("rb+") as file:
        file.seek(stat.st_size // 2)
        file.write(bytes(stat.st_size - stat.st_size // 2))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns + (0 if keep_mtime else 10**9)))
