"""The data types that the training modules share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from h3_engine import geometry
from h3_engine.model.transformer import SequenceLayout
from h3_engine.sampling.solver import TensorPair

LogFn = Callable[[str], object]


class ClipShape(NamedTuple):
    num_frames: int
    height: int  # in pixels
    width: int

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return geometry.get_latent_shape(*self)


class EncodedConditions(NamedTuple):
    """The keyframes and references of one example."""

    sequence: SequenceLayout  # of the complete example, on the CPU
    context: TensorPair  # the clean video and audio tokens that precede the target's


@dataclass(frozen=True)
class Example:
    """One encoded clip or prompt, on the device."""

    text: Tensor  # the text encoder's output, (tokens, text_dim)
    shape: ClipShape
    latents: TensorPair | None = None  # (1, 24, frames, height, width) and (2, 32, latents); None for a prompt
    has_audio: bool = True
    conditions: EncodedConditions | None = None
