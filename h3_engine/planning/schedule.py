"""Applies a request's `steps`, `step_cache` and `strength` to the schedule of its preset."""

from dataclasses import replace

from h3_engine.errors import InputError
from h3_engine.planning.preset_file import Preset
from h3_engine.sampling.params import SamplingParams
from h3_engine.sampling.solver import get_step_sigmas
from h3_engine.schema.request import Request

_SIGMA_TOLERANCE = 0.005  # a strength this close to a trained sigma counts as that sigma


def check_schedule(request: Request, preset: Preset) -> None:
    """Reject `steps` and `step_cache` where the preset's lists do not allow them."""
    if request.step_cache and preset.computed_steps is None:
        raise InputError(
            f"The {preset.name} preset has no step cache, since it needs every step; choose quality, or remove "
            "step_cache.",
            param="step_cache",
        )
    if request.steps not in (None, preset.steps) and (preset.sigmas or request.step_cache):
        fixed_list = "noise levels are" if preset.sigmas else "step cache is"
        raise InputError(
            f"steps is {request.steps}, and the {preset.name} preset's {fixed_list} for {preset.steps}; remove steps.",
            param="steps",
        )


def trim_schedule_to_strength(sampling: SamplingParams, strength: float) -> SamplingParams | None:
    """Return a distilled LoRA's schedule for a restyle: `strength`, then the trained sigmas below it.

    Return None if every trained sigma is above `strength`. Lower sigmas are reported to cause a dot grid artifact.
    """
    sigmas = [video_sigma for video_sigma, _ in get_step_sigmas(sampling)]
    if sigmas[-1] > strength + _SIGMA_TOLERANCE:
        return None
    num_higher_sigmas = sum(sigma >= strength - _SIGMA_TOLERANCE for sigma in sigmas)
    return replace(sampling, first_step=num_higher_sigmas - 1, keeps_schedule=True)
