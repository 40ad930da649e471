"""One class per kind of input.

The pipeline, the cost model, the safety check and `--save-inputs` iterate over a task's conditions, so a new subclass
reaches all four. Frames are uint8 RGB (frames, height, width, 3) at 24 fps. Waveforms are float32 (2, samples) at
32 kHz.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import numpy as np
import torch

from h3_engine.geometry import (
    OVERLAP_FRAMES,
    OVERLAP_LATENTS,
    SAMPLES_PER_LATENT,
    count_waveform_latents,
    round_frames_down,
)
from h3_engine.plan.workload import ConditionShape
from h3_engine.sampling.latent_state import ConditionEncoder, ConditionLatents, LatentState
from h3_engine.schema.events import Latents
from h3_engine.schema.resolution import Size

NamedArrays = Iterator[tuple[str, np.ndarray]]
MASK_NAME = "mask"  # the file stem of an edit's mask image


class Condition(ABC):
    """An input that a task is conditioned on. By default its latents precede the target in the packed sequence."""

    is_shared_by_windows: ClassVar[bool] = False  # whether all windows of a video use the same latents
    name: str  # unique within a task, and the stem of its files in `--save-inputs`
    label: str  # names it at the start of an error message

    @property
    @abstractmethod
    def shape(self) -> ConditionShape: ...

    @property
    def num_tokens(self) -> int:
        """The number of tokens that it adds to the packed sequence."""
        return self.shape.num_tokens

    @abstractmethod
    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        """Return its clean latents, on the CPU."""

    def apply(self, state: LatentState, latents: ConditionLatents) -> None:
        """Add the result of `encode`, now on the device, to `state`."""
        if latents.video is not None:
            state.context_video.append(latents.video)
        if latents.audio is not None:
            state.context_audio.append(latents.audio)

    @abstractmethod
    def iter_images(self, stride: int = 1) -> NamedArrays:
        """Yield (file stem, image) for each of its images. Of a video, yield every `stride`-th frame and the last."""

    def iter_waveforms(self) -> NamedArrays:
        """Yield (file stem, waveform) for its audio."""
        yield from ()


@dataclass(frozen=True)
class KeyframeCondition(Condition):
    """An image that the clip passes through."""

    name: str
    label: str
    frame_index: int  # relative to the task's window
    image: np.ndarray  # uint8 RGB (height, width, 3)
    # Set on the first (0) and last (-1) frame of a single-window clip, for which H3 has a dedicated packing.
    anchor: Literal[0, -1] | None = None

    @property
    def shape(self) -> ConditionShape:
        return ConditionShape(1, _get_size(self.image))

    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        return ConditionLatents(video=encoder.encode_video(self.image[None]))

    def iter_images(self, stride: int = 1) -> NamedArrays:
        yield self.name, self.image


@dataclass(frozen=True)
class ReferenceCondition(Condition):
    """An image, a video or an audio clip that the prompt refers to by a label such as <Picture 1>."""

    is_shared_by_windows: ClassVar[bool] = True
    name: str = field(init=False)
    label: str = field(init=False)
    number: int  # its position in the request, from 1
    kind: Literal["image", "video", "audio"]
    frames: np.ndarray | None  # one frame for an image. The text encoder reads all; the VAE the first 17n + 5.
    waveform: np.ndarray | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"ref{self.number}")
        object.__setattr__(self, "label", f"Reference {self.number}")

    @property
    def num_audio_latents(self) -> int:
        return 0 if self.waveform is None else count_waveform_latents(self.waveform.shape[1])

    @property
    def shape(self) -> ConditionShape:
        shape = ConditionShape(num_audio_latents=self.num_audio_latents, follows_resolution=False)
        if self.frames is None:
            return shape
        num_frames = round_frames_down(len(self.frames)) if self.kind == "video" else 1
        return replace(shape, num_frames=num_frames, size=_get_size(self.frames))

    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        return _encode_media(
            encoder, None if self.frames is None else self.frames[: self.shape.num_frames], self.waveform
        )

    def iter_images(self, stride: int = 1) -> NamedArrays:
        if self.frames is not None:
            is_image = self.kind == "image"
            yield from [(self.name, self.frames[0])] if is_image else _iter_frames(self.name, self.frames, stride)

    def iter_waveforms(self) -> NamedArrays:
        if self.waveform is not None:
            yield self.name, self.waveform


@dataclass(frozen=True)
class SoundtrackCondition(Condition):
    """Audio that a window keeps: the request's soundtrack, or the audio of its source video."""

    name: str = field(init=False)
    label: str = field(default="The soundtrack", init=False)
    window_number: int  # from 1
    waveform: np.ndarray  # from the window's first audio latent to one latent past its last
    conditioning_mask: np.ndarray  # bool (audio latents,); the model generates the latents where it is false

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"sound{self.window_number}")

    @property
    def shape(self) -> ConditionShape:
        return ConditionShape(num_audio_latents=len(self.conditioning_mask), is_context=False)

    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        if not self.conditioning_mask.any():
            return ConditionLatents()
        return ConditionLatents(audio=encoder.encode_audio(self.waveform[:, :-SAMPLES_PER_LATENT]))

    def apply(self, state: LatentState, latents: ConditionLatents) -> None:
        state.audio = latents.audio
        state.audio_conditioning_mask = None if latents.audio is None else torch.tensor(self.conditioning_mask)

    def iter_images(self, stride: int = 1) -> NamedArrays:
        yield from ()

    def iter_waveforms(self) -> NamedArrays:
        """Yield the audio that is kept, with silence where the model generates it."""
        sample_mask = self.conditioning_mask.repeat(SAMPLES_PER_LATENT)
        yield self.name, self.waveform[:, : len(sample_mask)] * sample_mask


@dataclass(frozen=True)
class SourceVideoCondition(Condition):
    """The frames that an edit starts from. A token is regenerated where both of its masks are true."""

    name: str = field(default="source", init=False)
    label: str = field(default="The source", init=False)
    frames: np.ndarray  # 17n + 5 frames
    time_mask: np.ndarray  # bool (video latents,)
    spatial_mask: np.ndarray  # bool (height / 32, width / 32)
    strength: float  # the sigma at which regenerated tokens start
    mask_image: np.ndarray | None  # uint8 RGB (height, width, 3), from which `spatial_mask` was computed

    @property
    def keeps_all_frames(self) -> bool:
        return not self.time_mask.any()

    @property
    def shape(self) -> ConditionShape:
        return ConditionShape(len(self.frames), _get_size(self.frames), is_context=False)

    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        return ConditionLatents(video=encoder.encode_video(self.frames))

    def apply(self, state: LatentState, latents: ConditionLatents) -> None:
        state.video, state.strength = latents.video, self.strength
        state.video_conditioning_mask = ~torch.tensor(self.time_mask[:, None, None] & self.spatial_mask).flatten()

    def iter_images(self, stride: int = 1) -> NamedArrays:
        yield from _iter_frames(self.name, self.frames, stride)
        if self.mask_image is not None:
            yield MASK_NAME, self.mask_image


@dataclass(frozen=True)
class UpscaleSourceCondition(Condition):
    """A finished clip to upscale, as frames or as saved latents. It has half the task's width and height."""

    name: str = field(default="source", init=False)
    label: str = field(default="The source", init=False)
    size: Size
    num_frames: int  # 17n + 5
    frames: np.ndarray | None = None  # their audio is a SoundtrackCondition
    latents: Latents | None = None

    @property
    def shape(self) -> ConditionShape:
        needs_encoding = self.frames is not None
        return ConditionShape(
            self.num_frames, self.size, is_context=False, needs_encoding=needs_encoding, follows_resolution=False
        )

    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        if self.latents is None:
            return _encode_media(encoder, self.frames, None)
        return ConditionLatents(torch.tensor(self.latents.video), torch.tensor(self.latents.audio))

    def apply(self, state: LatentState, latents: ConditionLatents) -> None:
        state.video = latents.video
        if latents.audio is not None:
            state.audio = latents.audio

    def iter_images(self, stride: int = 1) -> NamedArrays:
        if self.frames is not None:
            yield from _iter_frames(self.name, self.frames, stride)


@dataclass(frozen=True)
class OverlapCondition(Condition):
    """The last 22 frames of the previous window, from which a window continues."""

    name: str = field(default="extend", init=False)
    label: str = field(default="The video to extend", init=False)
    size: Size
    num_audio_latents: int  # 0 if the video to extend is silent

    @property
    def shape(self) -> ConditionShape:
        return ConditionShape(OVERLAP_FRAMES, self.size, self.num_audio_latents, needs_encoding=False)

    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        assert encoder.previous_latents is not None
        return self._slice_overlap(encoder.previous_latents)

    def apply(self, state: LatentState, latents: ConditionLatents) -> None:
        super().apply(state, latents)
        state.overlap = latents

    def iter_images(self, stride: int = 1) -> NamedArrays:
        yield from ()

    def _slice_overlap(self, latents: Latents) -> ConditionLatents:
        video, audio = latents.video[:, :, -OVERLAP_LATENTS:], latents.audio[:, :, -self.num_audio_latents :]
        return ConditionLatents(torch.tensor(video), torch.tensor(audio))


@dataclass(frozen=True)
class SavedLatentsCondition(OverlapCondition):
    """An overlap with the end of saved latents."""

    latents: Latents  # all of them, since the task decodes them before its own window

    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        return self._slice_overlap(self.latents)


@dataclass(frozen=True)
class VideoOverlapCondition(OverlapCondition):
    """An overlap with the end of a video file."""

    frames: np.ndarray
    waveform: np.ndarray | None

    @property
    def shape(self) -> ConditionShape:
        return replace(super().shape, needs_encoding=True)

    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        return _encode_media(encoder, self.frames, self.waveform)

    def iter_images(self, stride: int = 1) -> NamedArrays:
        return _iter_frames(self.name, self.frames, stride)

    def iter_waveforms(self) -> NamedArrays:
        if self.waveform is not None:
            yield self.name, self.waveform


@dataclass(frozen=True)
class PrefixVideoCondition(Condition):
    """A stream's `opening`. Its latents are the stream's first chunk, with which the KV cache is prefilled."""

    name: str = field(default="extend", init=False)
    label: str = field(default="The opening", init=False)
    frames: np.ndarray  # 17n frames, which the VAE encodes without lookahead
    waveform: np.ndarray

    @property
    def shape(self) -> ConditionShape:
        num_audio_latents = count_waveform_latents(self.waveform.shape[1])
        return ConditionShape(len(self.frames), _get_size(self.frames), num_audio_latents, is_context=False)

    def encode(self, encoder: ConditionEncoder) -> ConditionLatents:
        return _encode_media(encoder, self.frames, self.waveform)

    def apply(self, state: LatentState, latents: ConditionLatents) -> None:
        state.video, state.audio = latents

    def iter_images(self, stride: int = 1) -> NamedArrays:
        return _iter_frames(self.name, self.frames, stride)

    def iter_waveforms(self) -> NamedArrays:
        yield self.name, self.waveform


def _get_size(pixels: np.ndarray) -> Size:
    """Return (width, height) of an image or of frames."""
    return pixels.shape[-2], pixels.shape[-3]


def _encode_media(
    encoder: ConditionEncoder, frames: np.ndarray | None, waveform: np.ndarray | None
) -> ConditionLatents:
    video = None if frames is None else encoder.encode_video(frames)
    return ConditionLatents(video, None if waveform is None else encoder.encode_audio(waveform))


def _iter_frames(name: str, frames: np.ndarray, stride: int) -> NamedArrays:
    for index in sorted({*range(0, len(frames), stride), len(frames) - 1}):
        yield f"{name}-{index:04d}", frames[index]
