"""Making a clip with the samplers that inference uses, in such a way that a step can be redone with gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from h3_engine import geometry
from h3_engine.errors import GenerationError
from h3_engine.model.transformer import AUDIO, VIDEO, Adaptation, Embedded, Transformer
from h3_engine.sampling import chunks
from h3_engine.sampling.causal_sampler import Streamer, sampling_of
from h3_engine.sampling.denoise import sample
from h3_engine.sampling.sequence_layout import rows_to_audio, rows_to_video
from h3_engine.schema.stream_config import Recipe
from h3_train import flow
from h3_train.encoding import Example
from h3_train.lora import Lora
from h3_train.passes import Pair, Shape, predict, whole_layout


@dataclass(frozen=True)
class Rollout:
    latents: Pair  # (1, 24, frames, height, width) and (2, 32, latents)
    # Redoes that step of the schedule, and takes a gradient for its clean estimate back to the LoRA.
    backward: Callable[[int, Pair], None]


def as_latents(rows: Pair, shape: Shape) -> Pair:
    return rows_to_video(rows[0], *shape.grid), rows_to_audio(rows[1])


def adaptation_of(lora: Lora | None, transformer: Transformer) -> Adaptation:
    return Adaptation() if lora is None else lora.adaptation(transformer)


@torch.no_grad()
def whole_rollout(
    transformer: Transformer, lora: Lora | None, example: Example, recipe: Recipe, generator: torch.Generator
) -> Rollout:
    """As `h3 generate` samples."""
    text, shape, config = example.text, example.shape, transformer.config
    layout, recorded = whole_layout(len(text), shape), []

    def recording(sequence: Embedded, video: Tensor, audio: Tensor, timesteps: Tensor, share: None) -> Pair:
        recorded.append(((video, audio), 1 - timesteps.cpu()))
        return transformer(sequence, video, audio, timesteps)

    def backward(step: int, gradient: Pair) -> None:
        noisy, all_levels = recorded[step]
        levels = all_levels[VIDEO, None], all_levels[AUDIO, None]
        velocities = predict(transformer, adaptation_of(lora, transformer), layout, text, noisy, levels)
        video, audio = map(flow.clean_estimate, noisy, velocities, levels)
        torch.autograd.backward(as_latents((video, audio), shape), gradient)

    video = torch.randn(len(layout.rows.video), config["in_channels"] * geometry.PATCH**2, generator=generator)
    audio = torch.randn(len(layout.rows.audio), config["audio_in_channels"], generator=generator)
    sampling = sampling_of(recipe)
    noise, adaptation = (video.to(text.device), audio.to(text.device)), adaptation_of(lora, transformer)
    steps = sample(transformer, layout.rows, text, *noise, sampling, adaptation, generator, forward=recording)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return Rollout(as_latents(end.value, shape), backward)
    except GenerationError:
        raise FloatingPointError("sampled clip") from None


@torch.no_grad()
def streamed_rollout(
    transformer: Transformer,
    lora: Lora,
    example: Example,
    recipe: Recipe,
    generator: torch.Generator,
    position_gap: float = 0.0,
    keep: bool = False,
) -> Rollout:
    """As `h3 stream` samples. A step can be redone only with `keep`, which evicts nothing."""
    pieces = chunks.split(example.shape.frames, recipe.chunk)
    kept = len(pieces) - (1 if recipe.noisy_context else 2)  # the world has a slot of its own; the last is not cached
    streamer = Streamer(
        transformer,
        lora.adaptation(transformer),
        recipe,
        pieces,
        example.shape.grid[1:],
        example.text,
        generator,
        keep=kept if keep else None,
        position_gap=position_gap,
    )
    made = [streamer.denoise() for _ in pieces]

    def backward(step: int, gradient: Pair) -> None:
        # The cache is a constant, so chunks share no graph, and one chunk's activations are all that is held.
        for piece, chunk in zip(pieces, made, strict=True):
            estimate = streamer.redo(chunk.steps[step], lora.adaptation(transformer))
            torch.autograd.backward(estimate, (gradient[0][:, :, piece.video], gradient[1][:, :, piece.audio]))

    return Rollout((torch.cat([m.video for m in made], dim=2), torch.cat([m.audio for m in made], dim=2)), backward)
