"""What the page shows about a form before it is submitted: its size, its cost with each preset, and its warnings."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from h3_engine.errors import H3Error, InputError
from h3_engine.geometry import FPS
from h3_engine.media.mp4_metadata import read_settings
from h3_engine.plan.plans import PlanSummary
from h3_engine.planning.presets import get_preset_names
from h3_engine.schema.request import Request, StreamRequest
from h3_studio.service.formatting import format_estimate
from h3_studio.service.generation import GenerationService
from h3_studio.ui.forms import Form, FormError, FormParser
from h3_studio.ui.messages import reword_message, reword_warnings

_MISSING_LATENTS_WARNING = (
    "The server does not have this clip's latents, so it is extended from its frames. "
    "An earlier extension of its latents is not repeated, even with the same seed."
)


def estimate_form(service: GenerationService, parser: FormParser) -> dict[str, Any]:
    request = parser.parse_request()
    presets = dict(_estimate_presets(service, request)) if isinstance(request, Request) else {}
    try:
        with parser.assign_errors():
            summary = service.summarize_request(request)
            estimate = service.estimate_plan(summary)
    except FormError as error:
        return {"errors": error.errors, "presets": presets}  # another preset may fix the error
    warnings = reword_warnings(estimate["warnings"], parser.control_ids_by_file_name)
    has_prompts = all(values["prompt"].strip() for values in parser.form.get("storyboard", [parser.form]))
    return {
        "summary": format_estimate(estimate),
        "size": (summary.output.width, summary.output.height),
        "window_seconds": summary.workloads[0].num_frames / FPS,
        "preset": estimate["preset"],
        "presets": presets | {estimate["preset"]: _describe_cost(estimate)},
        "labels": _get_reference_labels(parser.form, summary),
        "warnings": warnings + [_MISSING_LATENTS_WARNING] * _has_lost_latents(summary.request),
        "notes": estimate["prompt_notes"] if has_prompts else [],
    }


def _estimate_presets(service: GenerationService, request: Request) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each other preset's cost, or why it cannot run `request`. Choosing one resets the steps and step cache."""
    for name in get_preset_names(service.model.checkpoint, service.model.settings):
        if name != request.preset:
            try:
                summary = service.summarize_request(replace(request, preset=name, steps=None, step_cache=False))
                yield name, _describe_cost(service.estimate_plan(summary))
            except H3Error as error:
                if error.param == "preset" or f"{name} preset" in str(error):  # otherwise no preset can run it
                    yield name, {"error": reword_message(str(error))}


def _describe_cost(estimate: Mapping[str, Any]) -> dict[str, Any]:
    parts = [f"{max(1, round(estimate['seconds']))} s"]
    if "quota_seconds" in estimate:
        parts.append(f"{estimate['quota_seconds']:.0f} s of quota")
    if estimate.get("runs", 1) > 1:
        parts.append(f"{estimate['runs']} runs")
    return {"cost": " · ".join(parts), "steps": estimate["steps"]}


def _get_reference_labels(form: Form, summary: PlanSummary) -> dict[str, tuple[str, ...]]:
    """Return the labels by row id. A shot's own references follow the shared ones."""
    shared_rows = form.get("references", [])
    groups = [(shared_rows, summary.reference_labels)]
    for shot, spec in zip(form.get("storyboard", ()), summary.shots, strict=True):
        groups.append((shared_rows + shot["references"], spec.reference_labels))
    return {row["id"]: labels for rows, all_labels in groups for row, labels in zip(rows, all_labels, strict=False)}


def _has_lost_latents(request: Request | StreamRequest) -> bool:
    """Return whether the planned `request` extends the mp4 of a clip that was made here, and not its latents."""
    if not isinstance(request, Request) or request.extend is None:
        return False
    try:
        return "stream" not in read_settings(Path(request.extend))
    except InputError:
        return False
