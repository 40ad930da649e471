"""The objectives that learn from clips: flow matching on the complete clip, and diffusion forcing per chunk."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from h3_engine import geometry
from h3_engine.model.transformer import LoraState, Transformer
from h3_engine.sampling.params import SamplingParams
from h3_engine.sampling.solver import TensorPair, get_step_sigmas
from h3_engine.schema.stream_config import CLEAN_TIMESTEP
from h3_engine.weights.random_init import create_generator
from h3_train import flow_matching
from h3_train.config import TrainingConfig
from h3_train.forward import (
    TrainingLayout,
    build_causal_layout,
    build_example_layout,
    patchify_latents,
    predict_velocities,
)
from h3_train.lora import TrainableLora
from h3_train.sharding import map_over_ranks
from h3_train.types import Example

_HELD_OUT_SIGMA_RANGES = ((0.0, 0.25), (0.25, 0.5), (0.5, 0.75), (0.75, 1.0))  # before the shift; one pass for each


def sample_noisy_tokens(
    clean: TensorPair, layout: TrainingLayout, sigmas: TensorPair, generator: torch.Generator
) -> tuple[TensorPair, TensorPair]:
    """Return the noisy tokens and their noise."""
    noise = flow_matching.sample_noise(clean[0], generator), flow_matching.sample_noise(clean[1], generator)
    video, audio = map(flow_matching.add_noise, clean, noise, layout.expand_to_tokens(sigmas))
    return (video, audio), noise


def sample_position_gap(config: TrainingConfig, generator: torch.Generator) -> float:
    """Return a random gap of up to `config.position_gap` seconds in rotary time, whose unit is one audio latent."""
    seconds = config.position_gap * torch.rand((), generator=generator).item()
    return seconds * geometry.SAMPLE_RATE / geometry.SAMPLES_PER_LATENT


def compute_denoising_losses(
    transformer: Transformer,
    lora: TrainableLora,
    example: Example,
    layout: TrainingLayout,
    config: TrainingConfig,
    generator: torch.Generator,
    sigma_range: tuple[float, float] = (0.0, 1.0),
    adapter_state: LoraState | None = None,
) -> dict[str, Tensor]:
    """Return the "video" and "audio" losses, and their weighted sum as "loss".

    Each chunk has its own sigma. A random number of leading chunks instead get the sigma of a stream's KV cache and no
    loss: sampled sigmas are almost never that low, so training would otherwise not cover the context of inference.
    """
    assert example.latents is not None
    num_chunks = layout.num_chunks
    clean = patchify_latents(example.latents)
    is_target = torch.arange(num_chunks) >= torch.randint(num_chunks, (), generator=generator)
    context_sigmas = (1 - CLEAN_TIMESTEP, 1 - CLEAN_TIMESTEP)
    if config.sampling.noisy_context:
        context_sigmas = get_step_sigmas(SamplingParams.from_stream_config(config.sampling))[-1]
    sigmas = flow_matching.sample_sigmas((num_chunks,), config.shifts, generator, sigma_range)
    sigmas = sigmas[0].where(is_target, context_sigmas[0]), sigmas[1].where(is_target, context_sigmas[1])
    noisy, noise = sample_noisy_tokens(clean, layout, sigmas, generator)
    lora_state = lora.pack_state(transformer, adapter_state)
    velocities = predict_velocities(transformer, lora_state, layout, example.text, noisy, sigmas)
    video, audio = (
        flow_matching.compute_loss(velocities[modality][mask], clean[modality][mask], noise[modality][mask])
        for modality, mask in enumerate(layout.expand_to_tokens((is_target, is_target)))
    )
    if not example.has_audio:
        return {"loss": video, "video": video}
    return {"loss": video + config.audio_weight * audio, "video": video, "audio": audio}


class DenoisingObjective:
    """The `flow` and `diffusion-forcing` objectives."""

    def __init__(self, transformer: Transformer, student: TrainableLora, config: TrainingConfig) -> None:
        self.transformer, self.student, self.config = transformer, student, config
        self.trainable_loras = {"student": student}
        self.adapter_state: LoraState | None = None  # of the frozen training adapter, which the student is stacked on

    def accumulate_gradients(self, example: Example, step: int, generator: torch.Generator) -> dict[str, float]:
        losses = self._compute_losses(example, generator)
        losses["loss"].backward()
        return {name: loss.item() for name, loss in losses.items()}

    @torch.no_grad()
    def evaluate_held_out(self, examples: Sequence[Example]) -> float:
        """Return the mean loss, with the same sigmas and noise at every call."""

        def compute_loss(case: tuple[int, tuple[float, float]]) -> float:
            index, sigma_range = case
            generator = create_generator(0, f"held out {case}")  # this string is a seed: do not reword it
            return self._compute_losses(examples[index], generator, sigma_range)["loss"].item()

        losses = map_over_ranks(compute_loss, list(product(range(len(examples)), _HELD_OUT_SIGMA_RANGES)))
        return sum(losses) / len(losses)

    def _compute_losses(
        self, example: Example, generator: torch.Generator, sigma_range: tuple[float, float] = (0.0, 1.0)
    ) -> dict[str, Tensor]:
        config = self.config
        if config.is_causal:
            position_gap = sample_position_gap(config, generator)
            layout = build_causal_layout(len(example.text), example.shape, config.sampling, position_gap)
        else:
            layout = build_example_layout(example, generator)
        return compute_denoising_losses(
            self.transformer, self.student, example, layout, config, generator, sigma_range, self.adapter_state
        )
