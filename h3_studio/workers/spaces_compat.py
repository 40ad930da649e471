"""Every dependency on the internals and error texts of `spaces`, whose version a Space's platform chooses."""

import copy
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import gradio as gr
import spaces.config
import spaces.zero.config
import torch
from gradio.context import LocalContext

try:
    from spaces.zero.errors import ZeroGPUException
except ImportError:  # 0.51 raises only gr.Error
    ZeroGPUException = gr.Error  # type: ignore[misc]

ZEROGPU_ERRORS = (gr.Error, ZeroGPUException)


@dataclass(frozen=True)
class ZeroGpuFailure:
    """A parsed error of a `spaces.GPU` call. `message` is plain text."""

    kind: Literal[
        "insufficient_quota",
        "duration_too_long",
        "over_limit",  # another limit on the booked seconds, for which the scheduler gives no figure
        "runs_exceeded",
        "token_expired",
        "rejected",
        "aborted",
        "worker_error",
        "other",
    ]
    message: str
    requested_seconds: int = 0  # quota seconds, for insufficient_quota and duration_too_long
    remaining_seconds: int = 0  # for insufficient_quota
    reset_delay: str = ""  # h:mm:ss until the quota resets, for insufficient_quota

    @property
    def may_accept_shorter_booking(self) -> bool:
        """Whether the scheduler might accept a shorter booking."""
        return self.kind in ("insufficient_quota", "duration_too_long", "over_limit")


def is_zerogpu() -> bool:
    return spaces.config.Config.zero_gpu


def get_duration_factor() -> float:
    """Return the factor by which `spaces` scales the duration of a `large` booking: 1.5 on the RTX PRO 6000."""
    return spaces.zero.config.get_config()["duration_factor"] if is_zerogpu() else 1.0


def detach_from_connection(is_cancelled: Callable[[], bool]) -> None:
    """In the current context, keep `spaces` from leaving the scheduler's queue when the client disconnects.

    From version 0.53, it leaves with a RuntimeError once `is_cancelled()` is true instead.
    """
    LocalContext.event_id.set(None)  # 0.51 watches this Gradio event
    if context_module := sys.modules.get("spaces.zero.context"):
        context = copy.copy(context_module.get())
        context.disconnect_detector = is_cancelled
        context_module._context_var.set(context)


def restore_maybe_exchange_device() -> None:
    """Undo a patch of `spaces` that breaks compilation in a worker.

    `spaces` leaves `torch.cuda._maybe_exchange_device` bound to `_exchange_device`, and Dynamo rejects two names for
    one function. This does nothing if the names are distinct or torch no longer has them.
    """
    current = getattr(torch.cuda, "_maybe_exchange_device", None)
    original = getattr(torch._C, "_cuda_maybeExchangeDevice", None)
    if original is not None and current is not None and current is getattr(torch.cuda, "_exchange_device", None):
        torch.cuda._maybe_exchange_device = original


def register_device_type_with_dynamo() -> None:
    """Let Dynamo trace `tensor.device` in a worker.

    `spaces` replaces `torch.device` with a wrapper class in the server process, so a Dynamo that was imported there
    lists the wrapper among its constant types instead of the real class, which the worker uses again.
    """
    from torch._dynamo.utils import common_constant_types

    common_constant_types.add(torch.device)


def parse_error(error: Exception) -> ZeroGpuFailure:
    """Classify one of `ZEROGPU_ERRORS`. `spaces` reports the scheduler's figures only in the message text."""
    title, message = _get_title_and_message(error)
    if match := re.search(r"\((\d+)s requested vs\. (-?\d+)s left\)\. Try again in ([^.]+)", message):
        return ZeroGpuFailure("insufficient_quota", message, int(match[1]), max(0, int(match[2])), match[3])
    if match := re.search(r"\((\d+)s\) is larger than the maximum allowed", message):
        return ZeroGpuFailure("duration_too_long", message, int(match[1]))
    if "ZeroGPU runs limit" in message:
        return ZeroGpuFailure("runs_exceeded", message)
    if message.startswith("Expired ZeroGPU proxy token"):
        return ZeroGpuFailure("token_expired", message)
    if title in ("ZeroGPU quota exceeded", "ZeroGPU pending credits exceeded"):
        return ZeroGpuFailure("over_limit", message)
    if title == "ZeroGPU queue timeout":  # for a browser, the message contains an HTML link
        return ZeroGpuFailure("rejected", re.sub(r"</?a\b[^>]*>", "", message))
    if message.startswith("GPU task aborted"):
        return ZeroGpuFailure("aborted", message)
    return ZeroGpuFailure("worker_error" if title == "ZeroGPU worker error" else "other", message)


def _get_title_and_message(error: Any) -> tuple[str, str]:
    # Newer versions of `spaces` wrap the worker's exception in `error.exception`.
    if isinstance(cause := getattr(error, "exception", error), gr.Error):
        return cause.title, str(cause.message).strip()
    return error.detail["title"], error.detail["message"]
