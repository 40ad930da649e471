"""The sampling parameters that clips and streams share."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from h3_engine.lora.types import ActiveLora, LoraSet
from h3_engine.schema.request import Request
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.settings import Precision

DEFAULT_KEEP_RATIO = 0.2

DecoderName = Literal["full", "light", "tiny", "pixel_head"]


@dataclass(frozen=True)
class SamplingParams:
    """A preset with the request's options applied. Every stage can read it as `task.sampling`."""

    preset: str
    steps: int
    video_shift: float
    audio_shift: float
    sparse: bool  # whether attention may be sparse; see `denoise.get_sparse_steps`
    sampler: Literal["euler", "renoise"] = "euler"  # renoise samples fresh noise between steps
    loras: LoraSet | None = None  # the preset's LoRA, then the request's
    keep_ratio: float = DEFAULT_KEEP_RATIO  # the fraction of key blocks that a sparse step attends to
    dense_steps: int | None = None  # the leading steps that stay dense; None is 1, or 2 with a reference video
    has_reference_video: bool = False
    decoder: DecoderName = "full"  # the preset's; see `planning.addons.attach_decoder`
    first_step: int = 0  # a refinement starts within the schedule, from a clip that is noised to that step's sigma
    sigmas: tuple[float, ...] | None = None  # of each step, before the shift; None spaces them evenly
    # If true, a restyle's strength replaces only the sigma of `first_step`. Otherwise it rescales the whole schedule.
    keeps_schedule: bool = False
    computed_steps: tuple[int, ...] | None = None  # with a step cache; the other steps reuse a residual
    bf16_keyframes: bool = False  # whether conditioning latents are rounded to bfloat16
    has_pending_lora: bool = False  # only in a summary: the preset's LoRA is not downloaded, so `loras` lacks it
    warnings: tuple[str, ...] = ()

    def apply_request(self, request: Request) -> Self:
        """Return a preset's parameters with the options of a validated clip request."""
        return replace(
            self,
            steps=request.steps or self.steps,
            sparse=self.sparse if request.attention is None else request.attention == "sparse",
            computed_steps=self.computed_steps if request.step_cache else None,
        )

    def apply_precision(self, precision: Precision) -> Self:
        """Clear `sparse` at bf16 and fp32, which have only dense attention."""
        return replace(self, sparse=self.sparse and precision.is_quantized)

    @property
    def active_loras(self) -> tuple[ActiveLora, ...]:
        return () if self.loras is None else self.loras.loras

    @property
    def step_range(self) -> range:
        """The indices of the steps that run."""
        return range(self.first_step, self.steps)

    @property
    def cached_steps(self) -> frozenset[int]:
        """The indices of the steps that run only the first block."""
        return frozenset(() if self.computed_steps is None else set(self.step_range[1:]) - set(self.computed_steps))

    @classmethod
    def from_stream_config(cls, config: StreamConfig) -> Self:
        return cls("stream", config.steps, config.video_shift, config.audio_shift, False, config.sampler)
