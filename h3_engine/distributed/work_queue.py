"""A queue of independent work items: any idle rank takes the next one, and rank 0 reports the results in order."""

import pickle
import signal
import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from h3_engine.distributed.env import get_rank, get_store, get_world_size
from h3_engine.distributed.group import all_gather_object, broadcast_object
from h3_engine.utils.signals import TERMINATION_SIGNALS


@contextmanager
def handle_termination(handler: Any) -> Iterator[None]:
    """Install `handler` for SIGTERM, with which torchrun stops its ranks, and for SIGHUP, which it forwards.

    After an exception they stay ignored: the process is already exiting, and still has to print its error.
    """
    previous_handlers = {number: signal.signal(number, handler) for number in TERMINATION_SIGNALS}
    try:
        yield
    except BaseException:
        previous_handlers = dict.fromkeys(TERMINATION_SIGNALS, signal.SIG_IGN)
        raise
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def run_work_queue[T](
    chains: Sequence[Sequence[int]],
    process_item: Callable[[int, Callable[[T], None]], None],
    report_result: Callable[[T], None],
) -> None:
    """Call `process_item(index, emit)` once for each index in `chains`. One rank processes a whole chain, in order.

    Rank 0 passes the emitted results, which must be picklable, to `report_result` in index order. If the job fails,
    it still reports the results of all finished items.
    """
    unreported = deque(sorted(index for chain in chains for index in chain))
    if get_world_size() == 1:
        for index in unreported:
            process_item(index, report_result)
        return
    store = get_store(broadcast_object(lambda: uuid.uuid4().hex))

    def report_finished_items(skip_unfinished: bool) -> None:
        while get_rank() == 0 and unreported:
            key = str(unreported[0])
            if store.check([key]):
                unreported.popleft()
                for result in pickle.loads(store.get(key)):
                    report_result(result)
            elif skip_unfinished:
                unreported.popleft()
            else:
                return

    try:
        with handle_termination(lambda signal_number, frame: sys.exit(128 + signal_number)):
            while (num_claimed := store.add("num_claimed", 1)) <= len(chains):
                for index in chains[num_claimed - 1]:
                    results: list[T] = []
                    try:
                        process_item(index, results.append)
                    finally:
                        store.set(str(index), pickle.dumps(results))  # type: ignore[arg-type]  # the stub omits bytes
                    report_finished_items(skip_unfinished=False)
            all_gather_object(None)
    finally:
        report_finished_items(skip_unfinished=True)
