"""The properties of an input file that its header declares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from h3_engine.utils.paths import get_display_name


@dataclass(frozen=True)
class MediaInfo:
    path: Path
    kind: Literal["image", "video", "audio"]
    size: tuple[int, int] = (0, 0)  # (width, height) as displayed: upright, with square pixels
    is_animated: bool = False  # an image with further frames or pages, which are not used
    start_time: float = 0.0  # the timestamp, in seconds, that a player shows as 0:00
    end_time: float | None = None  # the last timestamp, if the header declares it
    video_stream_index: int | None = None
    audio_stream_index: int | None = None
    frame_rate: float | None = None  # the average, if the header declares it
    is_mp4_compatible: bool = False  # whether the video's packets can be copied into an mp4

    @property
    def name(self) -> str:
        return get_display_name(self.path)

    @property
    def duration(self) -> float | None:
        return None if self.end_time is None else self.end_time - self.start_time
