import torch
from diffusers import MiniMaxH3Scheduler

from h3_train import flow_matching


def test_target_velocity_follows_the_scheduler_to_the_data():
    clean, noise = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))
    scheduler = MiniMaxH3Scheduler(shift=12.0)
    scheduler.set_timesteps(5)
    assert torch.allclose(flow_matching.shift_sigmas(torch.linspace(1, 0, 5), 12.0), scheduler.sigmas)
    state = noise
    for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        assert torch.allclose(flow_matching.sigma_to_timestep(sigma), timestep)
        assert torch.allclose(flow_matching.add_noise(clean, noise, sigma), state, atol=1e-5)
        state = scheduler.step(flow_matching.get_target_velocity(clean, noise), timestep, state, return_dict=False)[0]
    assert torch.allclose(state, clean, atol=1e-5)
