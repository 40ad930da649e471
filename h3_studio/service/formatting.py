"""Estimates, progress and reports as dictionaries and text. The page, the API and the command line share them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from h3_engine.cost.estimator import Estimate
from h3_engine.geometry import FPS
from h3_engine.output.report import Report, make_report
from h3_engine.plan.plans import PlanSummary
from h3_engine.prompting import Rewrite, prompt_notes
from h3_engine.prompting.rewriter import BUILDER
from h3_engine.schema.events import Progress
from h3_engine.settings import Settings
from h3_engine.weights.checkpoint import Checkpoint
from h3_studio.service.jobs import Waiting

_POST_RUN_FIELDS = ("compiled", "seconds", "stage_seconds", "approximations", "complete")


def serialize_report(report: Report, plan: PlanSummary, rewritten_by: str | None) -> dict[str, Any]:
    return asdict(report) | {"rewritten_by": rewritten_by, "prompt_notes": prompt_notes(plan)}


def serialize_rewrite(rewrite: Rewrite) -> dict[str, Any]:
    prompts = {"prompt": rewrite.request.prompt, "window_prompts": rewrite.window_prompts, "rewritten_by": rewrite.by}
    return prompts | ({"shot_prompts": rewrite.shot_prompts} if rewrite.shot_prompts else {})


def serialize_estimate(
    plan: PlanSummary, checkpoint: Checkpoint, settings: Settings, estimate: Estimate
) -> dict[str, Any]:
    """Return the report's fields that are known before the run, and the estimated GPU seconds."""
    report = asdict(make_report(plan, checkpoint, settings.quant))
    return {key: value for key, value in report.items() if key not in _POST_RUN_FIELDS} | {
        "variations": plan.output.num_variations,
        "prompt_notes": prompt_notes(plan),
        "seconds": round(estimate.seconds, 1),
        "cold_seconds": round(estimate.cold_seconds, 1),
        "booking": estimate.booking,
        "calibrated": estimate.calibrated,
    }


def format_estimate(estimate: Mapping[str, Any]) -> str:
    cost = f"{'About' if estimate['calibrated'] else 'Roughly'} {max(1, round(estimate['seconds']))} s"
    if "quota_seconds" in estimate:
        cost += f"; needs {estimate['quota_seconds']:.0f} s of your ZeroGPU quota"
        runs, max_runs = estimate["runs"], estimate["max_runs"]
        cost += f" in {runs} run{'s' * (runs != 1)}" + (f" (up to {max_runs} without PRO)" if max_runs > runs else "")
    clip_count = f"{estimate['variations']} clips of " if estimate["variations"] > 1 else ""
    return f"{clip_count}{_format_clip(estimate)}. {cost}."


def format_report(report: Mapping[str, Any]) -> str:
    return f"{_format_clip(report)}, seed {report['seed']}. Made in {report['seconds']:.1f} s."


def format_rewrite(rewritten_by: str) -> str:
    return f"Rewritten by {'the builder' if rewritten_by == BUILDER else rewritten_by}."


def format_progress(progress: Progress, streaming: bool = False) -> str:
    text = {
        "condition": "Reading the prompt and the inputs",
        "sample": f"Sampling: {progress.done} of {progress.total} {'chunks' if streaming else 'steps'}",
        "decode": "Decoding the clip",
    }[progress.stage]
    return text + (f" (part {progress.part} of {progress.parts})" if progress.parts > 1 else "")


def format_waiting(waiting: Waiting) -> str:
    if waiting.reason == "weights":
        return f"Preparing the model for its first use. {waiting.message}"
    if waiting.reason != "queue":
        return "Checking the request" if waiting.reason == "planning" else "Waiting for a GPU"
    running = f"{waiting.num_running} running job{'s' * (waiting.num_running != 1)}"
    return f"Queued behind {running}" + (f" and {waiting.position} waiting" if waiting.position else "")


def _format_clip(report: Mapping[str, Any]) -> str:
    steps = f"{report['steps']} step{'s' * (report['steps'] != 1)}"
    windows = f" in {report['windows']} windows" if report["windows"] > 1 else ""
    if shots := report.get("shots"):
        windows = f" in {len(shots)} shot{'s' * (len(shots) > 1)} ({sum(shot['cached'] for shot in shots)} cached)"
    return (
        f"{report['width']}x{report['height']}, {report['frames'] / FPS:.2f} s{windows}, {report['preset']} in {steps}"
    )
