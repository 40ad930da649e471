"""Distribution matching distillation: a student learns to sample in few steps what its teacher samples in many.

The student generates a clip. The teacher and a critic, which is trained on the student's clips, each denoise a noisy
copy. Their difference estimates the difference between the two distributions, and is the student's gradient.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from h3_engine.model.transformer import Transformer
from h3_engine.sampling.solver import TensorPair
from h3_engine.weights.random_init import create_generator
from h3_train import flow_matching
from h3_train.config import UNDISTILLED_STEPS, TrainingConfig
from h3_train.forward import (
    TrainingLayout,
    build_bidirectional_layout,
    patchify_latents,
    predict_velocities,
    unpatchify_tokens,
)
from h3_train.lora import TrainableLora, init_lora, pack_lora_state
from h3_train.losses import compute_denoising_losses, sample_noisy_tokens, sample_position_gap
from h3_train.rollouts import Rollout, run_bidirectional_rollout, run_causal_rollout
from h3_train.sharding import map_over_ranks
from h3_train.types import Example

_SCORE_SIGMA_RANGE = (0.02, 0.98)  # before the shift


class DistillationObjective:
    """The `self-forcing` and `few-step` objectives. If `teacher` is None, the base model is the teacher."""

    def __init__(
        self, transformer: Transformer, student: TrainableLora, teacher: TrainableLora | None, config: TrainingConfig
    ) -> None:
        self.transformer, self.student, self.teacher, self.config = transformer, student, teacher, config
        critic = copy.deepcopy(teacher)
        critic = critic or init_lora(transformer.config, student.rank, create_generator(config.seed, "critic"))
        self.critic = critic.to(student.device)
        self.trainable_loras = {"student": student, "critic": self.critic}
        self._teacher_moments: Tensor | None = None

    def accumulate_gradients(self, example: Example, step: int, generator: torch.Generator) -> dict[str, float]:
        """The critic gets gradients at every step, and the student at every multiple of `critic_steps`."""
        config = self.config
        layout = build_bidirectional_layout(len(example.text), example.shape)
        updates_student = step % config.critic_steps == 0
        rollout = self._run_student(example, generator, sample_position_gap(config, generator), updates_student)
        generated = replace(example, latents=rollout.latents)
        losses = {}
        if updates_student:
            gradient, losses["mismatch"] = self._compute_latent_gradient(generated, layout, generator)
            # The result depends on every step's clean estimate, so one random step approximates the complete rollout.
            rollout.backward(int(torch.randint(config.sampling.steps, (), generator=generator)), gradient)
        del rollout  # frees the KV cache before the critic's activations are allocated
        critic_losses = compute_denoising_losses(self.transformer, self.critic, generated, layout, config, generator)
        critic_losses["loss"].backward()
        return {"critic": critic_losses["loss"].item(), **losses}

    @torch.no_grad()
    def _compute_latent_gradient(
        self, generated: Example, layout: TrainingLayout, generator: torch.Generator
    ) -> tuple[TensorPair, float]:
        """Return the gradient for the student's latents, and the mean square of the critic-teacher difference."""
        assert generated.latents is not None
        transformer = self.transformer
        clean = patchify_latents(generated.latents)
        sigmas = flow_matching.sample_sigmas((1,), self.config.shifts, generator, _SCORE_SIGMA_RANGE)
        noisy, _ = sample_noisy_tokens(clean, layout, sigmas, generator)

        def denoise_with(lora: TrainableLora | None) -> list[Tensor]:
            lora_state = pack_lora_state(lora, transformer)
            velocities = predict_velocities(transformer, lora_state, layout, generated.text, noisy, sigmas)
            return list(map(flow_matching.estimate_clean, noisy, velocities, sigmas))

        # Normalized by the teacher's error, so that all sigmas have the same weight.
        estimates = zip(clean, denoise_with(self.teacher), denoise_with(self.critic), strict=True)
        video, audio = (
            (critic - teacher) / (student - teacher).abs().mean().clamp_min(1e-6)
            for student, teacher, critic in estimates
        )
        audio_weight = self.config.audio_weight
        gradient = unpatchify_tokens((video / video.numel(), audio_weight * audio / audio.numel()), generated.shape)
        return gradient, (video.square().mean() + audio_weight * audio.square().mean()).item()

    def evaluate_held_out(self, examples: Sequence[Example]) -> float:
        """Return the RMS difference between the student's and the teacher's per-channel latent mean and std."""
        if self._teacher_moments is None:
            self._teacher_moments = self._compute_moments(examples, use_teacher=True)
        difference = self._compute_moments(examples, use_teacher=False) - self._teacher_moments
        return difference.square().mean().sqrt().item()

    def _compute_moments(self, examples: Sequence[Example], use_teacher: bool) -> Tensor:
        teacher_sampling = replace(self.config.sampling, steps=UNDISTILLED_STEPS, sampler="euler")

        def compute_raw_moments(index: int) -> Tensor:
            example = examples[index]
            generator = create_generator(0, f"held out {index}")
            if use_teacher:
                rollout = run_bidirectional_rollout(
                    self.transformer, self.teacher, example, teacher_sampling, generator
                )
            else:
                rollout = self._run_student(example, generator)
            by_channel = [latents.transpose(0, 1).flatten(1) for latents in rollout.latents]
            return torch.stack([torch.cat([x.pow(power).mean(1) for x in by_channel]) for power in (1, 2)]).cpu()

        mean, mean_square = torch.stack(map_over_ranks(compute_raw_moments, range(len(examples)))).mean(0)
        return torch.cat([mean, (mean_square - mean**2).clamp_min(0).sqrt()])

    def _run_student(
        self, example: Example, generator: torch.Generator, position_gap: float = 0.0, retain_cache: bool = False
    ) -> Rollout:
        arguments = (self.transformer, self.student, example, self.config.sampling, generator)
        if self.config.is_causal:
            return run_causal_rollout(*arguments, position_gap, retain_cache)
        return run_bidirectional_rollout(*arguments)
