"""Flow matching with H3's conventions, for any model and batch shape.

`sigma` is the noise fraction: 0 is clean and 1 is pure noise. The model receives the timestep `1 - sigma`, and its
velocity points from the noise to the data. A sigma's dimensions are the leading dimensions of its latents.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def shift_sigmas(sigmas: Tensor, shift: float) -> Tensor:
    """Apply the schedulers' timestep shift, which moves `sigmas` towards 1."""
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def sample_sigmas(
    shape: tuple[int, ...],
    shifts: tuple[float, float],
    generator: torch.Generator,
    sigma_range: tuple[float, float] = (0.0, 1.0),
) -> tuple[Tensor, Tensor]:
    """Return video and audio sigmas. As in inference, both shifts apply to one value, uniform in `sigma_range`."""
    low, high = sigma_range
    uniform = low + (high - low) * torch.rand(shape, generator=generator)
    return shift_sigmas(uniform, shifts[0]), shift_sigmas(uniform, shifts[1])


def sample_noise(clean: Tensor, generator: torch.Generator) -> Tensor:
    """Sample on the CPU, so that a seed gives the same noise on every device."""
    return torch.randn(clean.shape, generator=generator).to(clean.device)


def sigma_to_timestep(sigma: Tensor) -> Tensor:
    return 1 - sigma


def add_noise(clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    return clean.lerp(noise, _broadcast_sigma(sigma, clean))


def get_target_velocity(clean: Tensor, noise: Tensor) -> Tensor:
    return clean - noise


def estimate_clean(noisy: Tensor, velocity: Tensor, sigma: Tensor) -> Tensor:
    return noisy + _broadcast_sigma(sigma, noisy) * velocity


def compute_loss(velocity: Tensor, clean: Tensor, noise: Tensor) -> Tensor:
    """Return the mean squared error of `velocity` over all elements."""
    return F.mse_loss(velocity.float(), get_target_velocity(clean, noise))


def _broadcast_sigma(sigma: Tensor, latents: Tensor) -> Tensor:
    return sigma.to(latents).reshape(*sigma.shape, *[1] * (latents.ndim - sigma.ndim))
