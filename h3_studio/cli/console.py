"""Output and error handling for the subcommands. Results go to stdout, and everything else to stderr."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from h3_engine.errors import H3Error, InputError
from h3_engine.utils.progress import print_status
from h3_engine.utils.signals import TERMINATION_SIGNALS, handle_signals


def print_error(error: H3Error) -> None:
    print_status("h3: " + " ".join(str(error).splitlines()))


def get_exit_code(error: H3Error) -> int:
    return 2 if isinstance(error, InputError) else 1


class TerminationInterrupt(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


def interrupt_on_termination() -> AbstractContextManager[None]:
    """Make the first SIGTERM or SIGHUP act as Ctrl-C. Later ones are ignored, since they would abort the cleanup."""
    process_id = os.getpid()
    is_interrupted = False

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal is_interrupted
        if os.getpid() != process_id:  # a forked child
            os._exit(128 + signal_number)
        if not is_interrupted:
            is_interrupted = True
            raise TerminationInterrupt(signal_number)

    return handle_signals(TERMINATION_SIGNALS, handle_signal)


@contextmanager
def translate_package_errors() -> Iterator[None]:
    """Convert `h3_aoti.PackageError`, which is written for the user but cannot derive from H3Error."""
    from h3_aoti import PackageError

    try:
        yield
    except PackageError as error:
        raise H3Error(str(error)) from error
