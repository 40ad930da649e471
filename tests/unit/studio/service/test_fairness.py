from hypothesis import given, settings
from hypothesis import strategies as st

from h3_studio.service.fairness import FairQueue, QueueFullError, check_queue_capacity


def is_admitted(waiting_client_ids, client_id, queue_size):
    try:
        check_queue_capacity(waiting_client_ids, client_id, queue_size, "jobs")
    except QueueFullError:
        return False
    return True


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from("abcdefgh"), max_size=60), st.integers(2, 8))
def test_queue_is_bounded_and_no_client_locks_out_a_second(client_ids, queue_size):
    waiting_ids = []
    for client_id in client_ids:
        if is_admitted(waiting_ids, client_id, queue_size):
            waiting_ids.append(client_id)
        else:
            assert len(waiting_ids) >= queue_size
    assert len(waiting_ids) <= 2 * queue_size
    assert is_admitted(["a"] * queue_size, "b", queue_size)


def test_clients_alternate():
    queue = FairQueue()
    for item in ("a1", "a2", "a3", "b1", "b2", "c1"):
        queue.add_item(item, item[0])
    expected = ["a1", "b1", "c1", "a2", "b2", "a3"]
    assert list(queue) == [queue.pop_next() for _ in expected] == expected


def test_new_clients_do_not_starve_a_waiting_item():
    queue, popped_items = FairQueue(), []
    for item in ("a1", "a2", "a3"):
        queue.add_item(item, "a")
    for index in range(8):
        queue.add_item(index, str(index))
        popped_items.append(queue.pop_next())
    assert "a3" in popped_items
