"""Progress bars as lines of text, so that one callback serves terminals and logs."""

import re
import shutil
import sys
import time
from collections.abc import Callable

from tqdm import tqdm

ProgressCallback = Callable[[str], object]  # receives one log line per call

_BAR_FORMAT = "|{bar:12}| {n_fmt}B of {total_fmt}B, {remaining} left"
_ERASE_REST_OF_LINE = "\x1b[K"


class TransientLine(str):
    """A line that the next one supersedes. A terminal overwrites it."""


def print_status(line: str) -> None:
    end = "\n"
    if sys.stderr.isatty():
        end = f"{_ERASE_REST_OF_LINE}\n"
        if isinstance(line, TransientLine):  # a line that wraps cannot be overwritten
            line = line[-(shutil.get_terminal_size().columns - 1) :]
            end = f"{_ERASE_REST_OF_LINE}\r"
    print(line, end=end, file=sys.stderr, flush=True)


def remove_bar(line: str) -> str:
    """Return `line` without the bar of a `ByteProgressBar`, which needs a monospaced font."""
    return re.sub(r" \|[#\d ]+\|", ",", line)


class ByteProgressBar:
    """Estimates the time left from the mean rate since it was created."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._start_time = time.monotonic()

    def format_line(self, label: str, done_bytes: int) -> str:
        done_bytes = min(done_bytes, self._total_bytes)
        elapsed_seconds = time.monotonic() - self._start_time
        bar = tqdm.format_meter(
            done_bytes, self._total_bytes, elapsed_seconds, ascii=True, unit_scale=True, bar_format=_BAR_FORMAT
        )
        line = f"{label} {bar}"
        return line if done_bytes == self._total_bytes else TransientLine(line)
