"""Gradio's concurrency groups, as keyword arguments for event listeners."""

from typing import Any

# Estimates read only headers. They have their own group, so that they never wait for a file to be decoded.
ESTIMATE_QUEUE: dict[str, Any] = {"concurrency_id": "estimates", "concurrency_limit": 4}
# A rewrite decodes its inputs and waits for a chat model.
REWRITE_QUEUE: dict[str, Any] = {"concurrency_id": "rewrites", "concurrency_limit": 4}
# For async handlers that submit a job, and those that only follow one. Jobs wait in JobManager's queue.
SUBMIT_QUEUE: dict[str, Any] = {"concurrency_id": "submissions", "concurrency_limit": None}
FOLLOW_QUEUE: dict[str, Any] = {"concurrency_id": "subscriptions", "concurrency_limit": None}
