"""Writes a stream's mp4, and copies its packets into fragmented mp4 segments that play during generation."""

import io
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import av
import numpy as np
from av.stream import Stream
from av.video.frame import PictureType

from h3_engine.errors import InputError
from h3_engine.geometry import FPS
from h3_engine.media.mp4 import DISCLOSURE, Mp4Writer
from h3_engine.utils.atomic_files import translate_write_errors, write_atomically
from h3_engine.utils.paths import get_display_name, get_path_type

# Each segment is a header and one fragment, with the timestamps of the full stream.
_MUXER_OPTIONS = {
    "movflags": "+empty_moov+frag_custom+frag_discont+default_base_moof+skip_trailer",
    "use_editlist": "0",
    "avoid_negative_ts": "disabled",
}


@dataclass(frozen=True)
class Segment:
    path: Path
    index: int  # from 0
    start: float  # seconds
    seconds: float


def check_segment_directory(segment_directory: Path) -> None:
    """Require a directory without segments, or a new directory in an existing one."""
    try:
        is_usable = (get_path_type(segment_directory) or get_path_type(segment_directory.parent)) == "directory"
    except OSError:
        is_usable = False
    if not is_usable:
        raise InputError(
            f"{get_display_name(segment_directory)} cannot hold the segments; name a directory whose parent exists."
        )
    if any(segment_directory.glob("segment-*.mp4")):
        raise InputError(
            f"{get_display_name(segment_directory)} has another stream's segments; remove them, or use a new directory."
        )


class SegmentWriter(Mp4Writer):
    """One H.264 and one AAC encoder run through the whole stream, so segments join without a seam.

    AAC looks ahead, so up to 64 ms of a segment's audio lie in the next one.
    """

    # Threads by slice, no B-frames and no look-ahead: a frame's packet is out as soon as the frame is in.
    _X264_OVERRIDES: ClassVar[dict[str, str]] = {"tune": "zerolatency", "forced-idr": "1"}
    _THREAD_TYPE = "SLICE"

    def __init__(
        self,
        path: Path,
        width: int,
        height: int,
        num_frames: int,
        settings: dict[str, Any],
        segment_directory: Path | None,
    ) -> None:
        super().__init__(path, width, height, num_frames, settings)
        self._segment_directory, self._num_segments = segment_directory, 0
        self._packets: list[tuple[Stream, av.Packet]] = []  # of the next segment; the encoding threads fill it
        self._segment_starts: set[int | None] = set()  # frames that begin a segment and are not yet encoded
        if segment_directory is not None:
            check_segment_directory(segment_directory)
            try:
                segment_directory.mkdir(exist_ok=True)
            except OSError as error:
                name = get_display_name(segment_directory)
                raise InputError(f"{name} cannot be created ({error.strerror}); choose another path.") from None

    def add_segment(self, waveform: np.ndarray, yuv: np.ndarray) -> Segment | None:
        """Queue one segment. With a segment directory, wait until its file is written and return it."""
        self._segment_starts.add(start_index := self.num_frames_added)
        self.add_audio(waveform)
        self.add_frames(yuv)
        if self.num_frames_added == self.num_frames:
            self._flush_audio()
        if self._segment_directory is None:
            return None
        segment = Segment(
            self._segment_directory / f"segment-{self._num_segments:05}.mp4",
            self._num_segments,
            start_index / FPS,
            len(yuv) / FPS,
        )
        self._num_segments += 1
        wait([self._last_audio_future])
        # Not tracked in `_futures`, so that a failure here does not discard the mp4.
        self._mux_executor.submit(self._write_segment, segment.path).result()
        return segment

    def _encode_frame(self, stream: Any, frame: av.VideoFrame | av.AudioFrame | None) -> list[av.Packet]:
        if isinstance(frame, av.VideoFrame) and frame.pts in self._segment_starts:
            self._segment_starts.remove(frame.pts)
            frame.pict_type = PictureType.I
        packets = super()._encode_frame(stream, frame)
        if self._segment_directory is not None:
            # A fragment has no negative times, so the packet that primes the audio decoder is left out.
            self._packets += [(stream, _copy_packet(packet)) for packet in packets if (packet.pts or 0) >= 0]
        return packets

    def _write_segment(self, path: Path) -> None:
        packets = self._packets
        self._packets = []
        buffer = io.BytesIO()
        with translate_write_errors(path):
            self._container.start_encoding()  # completes the templates, if no packet has been muxed yet
            with av.open(buffer, "w", format="mp4", container_options=_MUXER_OPTIONS) as container:
                container.metadata["description"] = DISCLOSURE
                output_streams = {
                    s.index: container.add_stream_from_template(s, True)
                    for s in (self._video_stream, self._audio_stream)
                }
                for stream, packet in packets:
                    packet.stream = output_streams[stream.index]
                    container.mux(packet)
            with write_atomically(path, create_parents=False, fsync=False) as temp_path:
                temp_path.write_bytes(buffer.getbuffer())


def _copy_packet(packet: av.Packet) -> av.Packet:
    """Copy `packet`, because a muxer modifies its stream and time base."""
    copy = av.Packet(bytes(packet))
    copy.pts, copy.dts, copy.time_base, copy.is_keyframe = packet.pts, packet.dts, packet.time_base, packet.is_keyframe
    copy.duration = packet.duration or 1  # x264 sets no duration, and its time base is one frame
    return copy
