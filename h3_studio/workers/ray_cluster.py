"""Starts a private Ray cluster on loopback, or joins the one at RAY_ADDRESS."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

from h3_engine.errors import InputError

_OBJECT_STORE_BYTES = 2**30  # holds tasks and decoded frames in transit; Ray spills any excess to disk


@contextmanager
def connect_to_ray() -> Iterator[None]:
    """Call this before anything imports `ray`, which reads its variables on import."""
    address = os.environ.get("RAY_ADDRESS", "").strip() or "local"
    # Despite its name, this applies on Linux too. Ray then takes loopback for this process's own address, instead of
    # looking up the route to a public DNS server. The nodes of an existing cluster keep their addresses.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":  # otherwise any user of this machine could run code through Ray's ports
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    try:
        import ray
    except ImportError:
        raise InputError("--workers needs Ray; install it with pip install -r requirements/ray.txt.") from None

    if address == "local":
        # Even without the dashboard and usage statistics, the API server queries the clouds' metadata addresses.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(
                address,
                num_cpus=0,  # workers reserve none, and Ray would start an idle process for each
                num_gpus=torch.cuda.device_count(),
                resources={"TPU": 0},  # detecting TPUs also queries a metadata address
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
    else:
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"RAY_ADDRESS is {address!r}, which cannot be joined ({error}).") from None
    try:
        yield
    finally:
        ray.shutdown()
