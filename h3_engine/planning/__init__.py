"""Turns a request into a plan, on the CPU. Every validation error is raised here, before any GPU time is spent."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from h3_engine.planning.clip import make_plan

__all__ = ["make_plan"]


def __getattr__(name: str) -> Any:
    """Import `make_plan` on first use, so that importing `preflight` does not import torch."""
    if name != "make_plan":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from h3_engine.planning.clip import make_plan

    return make_plan
