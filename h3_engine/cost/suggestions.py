"""Suggests the largest similar requests that fit a GPU quota."""

from collections.abc import Callable

from h3_engine.plan.smaller_workloads import find_smaller_requests
from h3_engine.plan.workload import ClipWorkload, Workload


def suggest_smaller_request(
    workload: Workload, get_quota_seconds: Callable[[Workload], int], quota: int, is_only_task: bool = True
) -> str:
    """Return a sentence, with a trailing space, that names the changes with which `quota` seconds suffice."""
    if not is_only_task:
        return "That is for one window or variation alone; a smaller canvas or fewer steps need less. "
    if isinstance(workload, ClipWorkload) and workload.upscales:
        return "Without upscale, or with a smaller or shorter clip, it needs less. "

    smaller_requests = find_smaller_requests(workload, lambda candidate: get_quota_seconds(candidate) <= quota)
    options = [f"{change} ({get_quota_seconds(candidate)} s)" for change, candidate in smaller_requests]
    return f"What fits in {quota} s: {', or '.join(options)}. " if options else "No useful clip fits in that. "
