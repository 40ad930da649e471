"""Shares a queue between clients: who is admitted to it, and in which order items leave it."""

from collections.abc import Hashable, Iterator, Sequence

from h3_engine.errors import H3Error


class QueueFullError(H3Error):
    code = "queue_full"


def check_queue_capacity(waiting_client_ids: Sequence[str], client_id: str, queue_size: int, noun: str) -> None:
    """Raise QueueFullError unless `client_id` may add an item. `noun` names the items in the message.

    One client may fill an idle queue. A client below its equal share is still admitted then, up to twice `queue_size`.
    """
    total_count, client_count = len(waiting_client_ids), waiting_client_ids.count(client_id)
    client_limit = queue_size // len({*waiting_client_ids, client_id})
    if total_count >= queue_size and (client_count >= client_limit or total_count >= 2 * queue_size):
        raise QueueFullError(
            f"Queue is full: {total_count} {noun} are waiting, and {client_count} of them are yours; try again later."
        )


class FairQueue[T: Hashable]:
    """A round-robin queue: each round holds at most one item per client, in the order of arrival."""

    def __init__(self) -> None:
        self._current_round = 0
        self._entries: dict[T, tuple[int, str]] = {}  # (round, client id), in the order of arrival

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[T]:
        """Iterate in the order in which `pop_next` would return the items."""
        return iter(sorted(self._entries, key=lambda item: self._entries[item][0]))

    @property
    def client_ids(self) -> list[str]:
        """The client of each item."""
        return [client_id for _, client_id in self._entries.values()]

    def add_item(self, item: T, client_id: str) -> None:
        # Never the current round, or a stream of new clients would starve the later rounds.
        client_rounds = [index for index, other_id in self._entries.values() if other_id == client_id]
        self._entries[item] = max([self._current_round, *client_rounds]) + 1, client_id

    def remove_item(self, item: T) -> bool:
        """Return whether `item` was queued."""
        return self._entries.pop(item, None) is not None

    def pop_next(self) -> T:
        item = next(iter(self))
        self._current_round, _ = self._entries.pop(item)
        return item
