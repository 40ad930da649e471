"""Tasks: the units of GPU work. A task pickles and holds all of its inputs, so a worker reads no media file."""

from dataclasses import dataclass, field

from h3_engine.geometry import Window, get_latent_shape
from h3_engine.model.text_encoder import PromptInputs
from h3_engine.plan.conditions import (
    Condition,
    KeyframeCondition,
    OverlapCondition,
    PrefixVideoCondition,
    ReferenceCondition,
    SavedLatentsCondition,
    SoundtrackCondition,
    SourceVideoCondition,
    UpscaleSourceCondition,
)
from h3_engine.plan.workload import ClipWorkload, Mode, StreamWorkload, get_transformer_name
from h3_engine.sampling.chunks import Chunk
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.events import Latents
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.weights.addons import Addon


@dataclass(frozen=True, kw_only=True)
class _BaseTask:
    mode: Mode = "t2va"
    width: int
    height: int
    seed: int
    sampling: SamplingParams
    prompt_inputs: PromptInputs
    conditions: tuple[Condition, ...] = ()  # in the order of their tokens: keyframes, references, overlap
    decoder: Addon | None = None  # None is the released video decoder

    @property
    def addons(self) -> tuple[Addon, ...]:
        return () if self.decoder is None else (self.decoder,)

    @property
    def decoder_component(self) -> str:
        return "vae" if self.decoder is None else self.decoder.name

    @property
    def transformer(self) -> str:
        return get_transformer_name(self.mode)

    @property
    def num_pixels(self) -> int:
        return self.width * self.height

    @property
    def encodes_images(self) -> bool:
        """Whether the task runs the video VAE's encoder."""
        return any(condition.shape.encodes_images for condition in self.conditions)

    def _filter_conditions[ConditionT: Condition](self, condition_type: type[ConditionT]) -> tuple[ConditionT, ...]:
        return tuple(condition for condition in self.conditions if isinstance(condition, condition_type))

    def _find_condition[ConditionT: Condition](self, condition_type: type[ConditionT]) -> ConditionT | None:
        return next(iter(self._filter_conditions(condition_type)), None)


@dataclass(frozen=True, kw_only=True)
class ClipTask(_BaseTask):
    """One window of a video, with one seed."""

    window: Window
    inputs_cached: bool = False  # whether an earlier variation has encoded the prompt and the conditions
    # With an upscaler, the task refines a clip of half its size: that of `base_task`, or else `upscale_source`.
    upscaler: Addon | None = None
    base_task: "ClipTask | None" = None

    @property
    def addons(self) -> tuple[Addon, ...]:
        return tuple(filter(None, (self.decoder, self.upscaler)))

    @property
    def num_steps(self) -> int:
        """The number of denoising steps that it runs, those of `base_task` included."""
        return len(self.sampling.step_range) + (0 if self.base_task is None else self.base_task.num_steps)

    @property
    def num_frames(self) -> int:
        return self.window.num_frames

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return get_latent_shape(self.num_frames, self.height, self.width)

    @property
    def seq_len(self) -> int:
        """The length of the packed sequence, without padding."""
        return self.workload.seq_len

    @property
    def keyframes(self) -> tuple[KeyframeCondition, ...]:
        return self._filter_conditions(KeyframeCondition)

    @property
    def references(self) -> tuple[ReferenceCondition, ...]:
        return self._filter_conditions(ReferenceCondition)

    @property
    def soundtrack(self) -> SoundtrackCondition | None:
        return self._find_condition(SoundtrackCondition)

    @property
    def source_video(self) -> SourceVideoCondition | None:
        return self._find_condition(SourceVideoCondition)

    @property
    def upscale_source(self) -> UpscaleSourceCondition | None:
        return self._find_condition(UpscaleSourceCondition)

    @property
    def overlap(self) -> OverlapCondition | None:
        return self._find_condition(OverlapCondition)

    @property
    def saved_latents(self) -> Latents | None:
        """The latents that the task extends, if it extends a latents file."""
        condition = self._find_condition(SavedLatentsCondition)
        return None if condition is None else condition.latents

    @property
    def workload(self) -> ClipWorkload:
        source_video = self.source_video
        return ClipWorkload(
            mode=self.mode,
            width=self.width,
            height=self.height,
            window=self.window,
            sampling=self.sampling,
            num_prompt_tokens=len(self.prompt_inputs.token_ids),
            num_vision_tokens=int((self.prompt_inputs.token_types != 0).sum()),
            conditions=tuple(condition.shape for condition in self.conditions),
            inputs_cached=self.inputs_cached,
            decodes_video=source_video is None or not source_video.keeps_all_frames,
            extends_latents=self.saved_latents is not None,
            has_base_video=source_video is not None or self.overlap is not None,
            decoder=self.decoder_component,
            upscales=self.upscaler is not None,
            base=None if self.base_task is None else self.base_task.workload,
        )


@dataclass(frozen=True, kw_only=True)
class StreamTask(_BaseTask):
    """A whole stream, generated chunk by chunk."""

    num_frames: int  # the prefix included
    config: StreamConfig
    chunks: tuple[Chunk, ...]  # the first is the prefix, if there is one
    scheduled_prompts: dict[int, PromptInputs] = field(default_factory=dict)  # by the index of their first chunk
    max_text_tokens: int  # the KV cache's capacity for a prompt
    cache_bytes: int

    @property
    def prefix(self) -> PrefixVideoCondition | None:
        return self._find_condition(PrefixVideoCondition)

    @property
    def num_prefix_frames(self) -> int:
        return 0 if self.prefix is None else len(self.prefix.frames)

    @property
    def latent_size(self) -> tuple[int, int]:
        """(height, width) in latents."""
        return get_latent_shape(self.num_frames, self.height, self.width)[1:]

    @property
    def seq_len(self) -> int:
        """The length of the longest chunk."""
        return self.workload.seq_len

    @property
    def workload(self) -> StreamWorkload:
        prompts = (self.prompt_inputs, *self.scheduled_prompts.values())
        return StreamWorkload(
            width=self.width,
            height=self.height,
            num_frames=self.num_frames,
            num_prefix_frames=self.num_prefix_frames,
            sampling=self.sampling,
            config=self.config,
            chunks=self.chunks,
            prompt_lengths=tuple(len(prompt.token_ids) for prompt in prompts),
            decoder=self.decoder_component,
        )


Task = ClipTask | StreamTask
