"""One training example before it is encoded: an image, a part of a video, or only a caption."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from h3_engine import geometry
from h3_engine.errors import InputError
from h3_engine.media import audio, image, video
from h3_engine.media.media_info import MediaInfo
from h3_engine.planning.preflight import MediaSelection
from h3_engine.utils.fingerprints import FileFingerprint, compute_file_sha256
from h3_engine.utils.paths import get_display_name, make_corrupt_file_error
from h3_train.types import ClipShape


class HashedFile(NamedTuple):
    path: Path
    fingerprint: FileFingerprint  # from before `sha256` was computed
    sha256: str

    @classmethod
    def from_path(cls, path: Path) -> "HashedFile":
        return cls(path, FileFingerprint.from_path(path), compute_file_sha256(path))


class ReferenceFile(NamedTuple):
    file: HashedFile
    selection: MediaSelection
    max_frames: int  # the length that a video or an audio file is trimmed to


@dataclass(frozen=True)
class Clip:
    name: str
    caption: str
    shape: ClipShape  # of one frame for an image
    media: MediaInfo | None = None  # None if only the caption is used
    file: HashedFile | None = None
    start_frame: int = 0  # at 24 fps
    anchors: tuple[Literal[0, -1], ...] = ()  # the frames that are also keyframes
    references: tuple[ReferenceFile, ...] = ()
    seq_len: int = 0  # with the caption and the conditions

    @property
    def sha256(self) -> str:
        return "" if self.file is None else self.file.sha256

    @property
    def has_audio(self) -> bool:
        return self.media is not None and self.media.audio_stream_index is not None

    @property
    def is_image(self) -> bool:
        return self.shape.num_frames == 1

    @property
    def is_conditioned(self) -> bool:
        return bool(self.anchors or self.references)

    def read_frames(self, first_frame: int, num_frames: int) -> np.ndarray:
        """Return uint8 (frames, height, width, 3). `first_frame` counts from the clip's start."""
        assert self.media is not None
        size = self.shape.width, self.shape.height
        if self.is_image:
            return image.read_image(self.media, size)[None]
        frames, _ = video.read_frames(self.media, (self.start_frame + first_frame) / geometry.FPS, num_frames, size)
        if len(frames) < num_frames:
            raise make_corrupt_file_error(self.media.path)
        return frames

    def read_waveform(self) -> np.ndarray:
        """Return float32 (2, samples), padded with silence to the clip's length."""
        num_samples = geometry.count_audio_latents(self.shape.num_frames) * geometry.SAMPLES_PER_LATENT
        padded = np.zeros((2, num_samples), np.float32)
        if self.media is not None and self.has_audio:
            waveform, _ = audio.read_audio(self.media, self.start_frame / geometry.FPS, num_samples)
            padded[:, : waveform.shape[1]] = waveform
        return padded

    def check_files_unchanged(self) -> None:
        for file in (self.file, *(reference.file for reference in self.references)):
            if file is not None and FileFingerprint.from_path(file.path) != file.fingerprint:
                raise InputError(f"{get_display_name(file.path)} changed after it was validated; run again.")
