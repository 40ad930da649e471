"""The environment that torchrun sets, read without importing torch. Outside torchrun a process is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from h3_engine.errors import InputError

if TYPE_CHECKING:
    from torch.distributed import Store

DISTRIBUTED_COMMANDS = ("generate", "train")


def _get_env_int(name: str, default: int) -> int:
    """Read `name` only under torchrun: cluster schedulers also set RANK and WORLD_SIZE for single processes."""
    return int(os.environ[name]) if "TORCHELASTIC_RUN_ID" in os.environ else default


def get_rank() -> int:
    return _get_env_int("RANK", 0)


def get_local_rank() -> int:
    return _get_env_int("LOCAL_RANK", 0)


def get_world_size() -> int:
    return _get_env_int("WORLD_SIZE", 1)


@contextmanager
def wrap_command(name: str | None) -> Iterator[None]:
    """Wrap the CLI command `name`: reject it if it cannot run on several ranks, and give only rank 0 a stdout."""
    with report_first_error():
        if get_world_size() > 1 and name is not None and not name.startswith("-") and name not in DISTRIBUTED_COMMANDS:
            supported = " and ".join(DISTRIBUTED_COMMANDS)
            raise InputError(f"Only {supported} can be shared by ranks; run h3 {name} without torchrun.")
        if get_rank() == 0:
            yield
        else:
            with Path(os.devnull).open("w") as devnull, redirect_stdout(devnull):
                yield


@contextmanager
def report_first_error() -> Iterator[None]:
    """Let only the first failing rank of a machine raise, so that the user sees one error. May be nested.

    The other ranks have hit the same error, or a broken connection to that rank. They exit with code 0, because on
    any other code torchrun would kill the first rank before it has printed its error.
    """
    try:
        yield
    except Exception:
        if get_world_size() > 1 and not _is_first_to_fail():
            raise SystemExit(0) from None
        raise


def get_store(topic: str) -> "Store":
    """Return a `PrefixStore` for `topic` on torchrun's `TCPStore`. It works without a process group."""
    import torch.distributed as dist

    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(minutes=1))
    return dist.PrefixStore(f"h3/{os.environ['TORCHELASTIC_RESTART_COUNT']}/{topic}", store)


def _is_first_to_fail() -> bool:
    import torch.distributed as dist

    rank = str(get_rank())
    try:
        return get_store("failed").compare_set(os.environ["GROUP_RANK"], "", rank) == rank.encode()
    except dist.DistError:  # without the store, a duplicate error is better than none
        return True
