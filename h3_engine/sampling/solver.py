"""Noise schedules and flow-matching arithmetic. In H3, timestep = 1 - sigma and velocity points toward the data."""

import torch
from diffusers import MiniMaxH3Scheduler
from torch import Tensor

from h3_engine.errors import GenerationError
from h3_engine.sampling.params import SamplingParams

TensorPair = tuple[Tensor, Tensor]  # (video, audio)
Sigmas = tuple[float, float]  # (video, audio)

CONDITION_TIMESTEP = 0.999  # conditioning video tokens keep a trace of noise


def make_scheduler(shift: float, params: SamplingParams, strength: float = 1.0) -> MiniMaxH3Scheduler:
    """Return a scheduler with `params.steps` steps, from sigma `strength` down to 0. See `params.keeps_schedule`."""
    scheduler = MiniMaxH3Scheduler(
        shift=shift, stochastic_sampling=params.sampler == "renoise", shift_provided_sigmas=True
    )
    if strength < 1 and not params.keeps_schedule:
        unshifted = strength / (shift - (shift - 1) * strength)
        scheduler.set_timesteps(sigmas=torch.linspace(unshifted, 0, params.steps + 1, dtype=torch.float64))
    elif params.sigmas is None:
        scheduler.set_timesteps(params.steps + 1)  # diffusers counts the final sigma too
    else:
        scheduler.set_timesteps(sigmas=[*params.sigmas, 0.0])
    if params.keeps_schedule:
        scheduler.sigmas[params.first_step], scheduler.timesteps[params.first_step] = strength, 1 - strength
    scheduler.set_begin_index(params.first_step)
    return scheduler


def get_step_sigmas(params: SamplingParams) -> list[Sigmas]:
    """Return the sigmas of each step's input."""
    video, audio = (make_scheduler(shift, params).sigmas.tolist() for shift in (params.video_shift, params.audio_shift))
    return list(zip(video, audio, strict=True))[:-1]


def stack_timesteps(video: Tensor, audio: Tensor) -> Tensor:
    """Return (..., 4): the timesteps of VIDEO, AUDIO, CONDITION_VIDEO and CONDITION_AUDIO tokens."""
    return torch.stack([video, audio, video.clamp_min(CONDITION_TIMESTEP), torch.ones_like(audio)], dim=-1)


def predict_clean(noisy: Tensor, velocity: Tensor, sigma: float) -> Tensor:
    return noisy + sigma * velocity


def add_noise(clean: TensorPair, noise: TensorPair, sigmas: Sigmas) -> TensorPair:
    return clean[0].lerp(noise[0], sigmas[0]), clean[1].lerp(noise[1], sigmas[1])


def check_finite(location: str, *tensors: Tensor) -> None:
    """Raise a GenerationError that names `location` if a tensor has a NaN or an infinity."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise GenerationError(
            f"The model gave values that are not finite at {location}, so the run was stopped; try another seed, "
            "fewer references or weaker LoRAs."
        )
