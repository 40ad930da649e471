"""Encodes a clip as H.264 and AAC in an mp4 that plays the same in every player and carries its settings."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, Self

import av
import numpy as np
from av.container import OutputContainer

from h3_engine.errors import GenerationError, InputError
from h3_engine.geometry import FPS, count_audio_samples
from h3_engine.media.aac import PeakLimiter, add_aac_stream, check_waveform
from h3_engine.media.mp4_metadata import TAG, read_settings, serialize_settings
from h3_engine.media.mp4_space import SpaceReservation
from h3_engine.utils.atomic_files import (
    make_write_error,
    remove_abandoned_temp_directories,
    reserve_temp_path,
    translate_write_errors,
)
from h3_engine.utils.paths import get_display_name, get_path_type

__all__ = ["Mp4Writer", "read_settings"]

DISCLOSURE = "AI-generated with MiniMax H3"

# A pixel head delivers all frames at once, so the encoder's time adds to the request's. CAVLC without B-frames takes
# about a third of the time of veryfast at CRF 17, for the same quality; see benchmarks/mp4.py.
_X264_OPTIONS = {
    "preset": "superfast",
    "crf": "18",
    "x264-params": "cabac=0:bframes=0",
    "colorspace": "bt709",
    "color_primaries": "bt709",
    "color_trc": "bt709",
    "color_range": "tv",
    "chroma_sample_location": "left",
}
# The default timescale of 1000 can represent neither the duration of a frame nor that of an audio sample.
MUXER_OPTIONS = {"movflags": "+faststart", "movie_timescale": "96000"}
_MAX_X264_THREADS = 16  # each waits for rows of the previous frame, so more of them are slower
_MAX_QUEUED_FRAMES = 400  # more than one window has, so only a longer video ever waits for the encoder


@contextmanager
def open_temp_mp4(path: Path, settings_tag: str) -> Iterator[tuple[OutputContainer, Path]]:
    """Yield a tagged container and its temporary file, which is deleted unless the caller has moved it to `path`."""
    name = get_display_name(path)
    with ExitStack() as cleanup:
        try:
            if get_path_type(path) not in (None, "file"):
                raise InputError(f"{name} is not a file; name the mp4 to write, such as clip.mp4.")
            remove_abandoned_temp_directories(path.parent)
            temp_path = cleanup.enter_context(reserve_temp_path(path.absolute()))
        except OSError as error:
            raise InputError(f"{name} cannot be written ({error.strerror}); choose another directory.") from None
        container = av.open(f"file:{temp_path}", "w", format="mp4", container_options=MUXER_OPTIONS)
        container.metadata.update({TAG: settings_tag, "description": DISCLOSURE})
        try:
            yield container, temp_path
        finally:
            with suppress(av.FFmpegError):
                container.close()


class Mp4Writer:
    """Takes audio chunks, each before its frames. The file appears atomically when the `with` block succeeds.

    The calls only queue their arrays for the encoders' and the muxer's threads, so leave them unchanged afterwards.

    A full disk sets `disk_error`, which ends the block. If at least `min_kept_frames` fitted, they become the file,
    and `num_frames` is their count. Otherwise the error is raised.
    """

    _X264_OVERRIDES: ClassVar[dict[str, str]] = {}
    _THREAD_TYPE = "FRAME"  # slice threads, PyAV's default, lower the quality

    def __init__(self, path: Path | str, width: int, height: int, num_frames: int, settings: dict[str, Any]) -> None:
        self._path, self._width, self._height, self.num_frames = Path(path), width, height, num_frames
        self._settings_tag = serialize_settings(settings)
        self.num_frames_added = 0
        self._num_samples_added = 0
        self._limiter = PeakLimiter()
        self._cleanup = ExitStack()
        self._is_audio_flushed = False
        self._futures: deque[tuple[Future[None], int]] = deque()  # with `num_frames_added` at submission
        self._audio_packets: deque[av.Packet] = deque()
        self._video_packets: list[av.Packet] = []  # not yet muxed
        self._num_frames_muxed = 0
        self.min_kept_frames = num_frames
        self.disk_error: GenerationError | None = None

    def __enter__(self) -> Self:
        self._container, self._temp_path = self._cleanup.enter_context(open_temp_mp4(self._path, self._settings_tag))
        self._reservation = SpaceReservation(self._temp_path, len(self._settings_tag))
        self._add_video_stream()
        self._audio_stream = add_aac_stream(self._container)
        # The muxer has its own thread, since x264's workers would idle while it writes or waits for the audio.
        self._executors = [ThreadPoolExecutor(1, name) for name in ("x264", "aac", "mp4")]
        self._video_executor, self._audio_executor, self._mux_executor = self._executors
        self._submit_encoding(self._video_executor, self._video_stream.codec_context.open)  # before the frames arrive
        return self

    def _add_video_stream(self) -> None:
        self._video_stream = self._container.add_stream("libx264", FPS, _X264_OPTIONS | self._X264_OVERRIDES)
        codec = self._video_stream.codec_context
        codec.width, codec.height, codec.pix_fmt = self._width, self._height, "yuv420p"
        codec.thread_type = self._THREAD_TYPE
        codec.thread_count = _MAX_X264_THREADS if (os.cpu_count() or 1) >= _MAX_X264_THREADS else 0  # 0 is automatic

    def add_audio(self, waveform: np.ndarray) -> None:
        """Queue float32 (2, samples).

        The track is cut or padded to the video's duration, which 40 audio latents per second do not match exactly.
        """
        check_waveform(waveform)
        waveform = waveform[:, : max(0, count_audio_samples(self.num_frames) - self._num_samples_added)]
        if waveform.size:
            self._submit_audio(self._encode_audio, np.ascontiguousarray(waveform, np.float32), self._num_samples_added)
            self._num_samples_added += waveform.shape[1]

    def truncate_output(self) -> None:
        """End the clip after the frames added so far."""
        self.num_frames = self.num_frames_added

    def add_frames(self, yuv: np.ndarray) -> None:
        """Queue uint8 (frames, height * 3 / 2, width), the output of `rgb_to_yuv420`."""
        if self.disk_error:
            raise self.disk_error
        if not self._num_samples_added:
            raise ValueError("add_audio must be called before add_frames.")
        if yuv.dtype != np.uint8 or yuv.shape[1:] != (self._height * 3 // 2, self._width):
            raise ValueError(f"{yuv.dtype} {yuv.shape} are not 4:2:0 frames of {self._width}x{self._height}.")
        self._pad_audio(self.num_frames_added + len(yuv) - 1)  # chunk rounding may leave audio one frame short
        self._submit_video(self._encode_video, yuv, self.num_frames_added)
        self.num_frames_added += len(yuv)

    def _pad_audio(self, num_frames: int) -> None:
        self.add_audio(np.zeros((2, max(0, count_audio_samples(num_frames) - self._num_samples_added)), np.float32))

    def _flush_audio(self) -> None:
        if not self._is_audio_flushed:
            self._pad_audio(self.num_frames)
            self._is_audio_flushed = True
            self._submit_audio(lambda: self._audio_packets.extend(self._encode_frame(self._audio_stream, None)))

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool | None:
        try:
            if is_finished := error in (None, self.disk_error):
                self._finalize_file()
            return is_finished
        finally:
            for executor in self._executors:
                executor.shutdown(cancel_futures=True)
            self._cleanup.close()

    def _finalize_file(self) -> None:
        if self.num_frames_added != self.num_frames and not self.disk_error:
            raise GenerationError(f"The run gave {self.num_frames_added} of {self.num_frames} frames; try again.")
        self.truncate_output()
        self._flush_audio()
        self._submit_video(self._video_stream.encode, None)
        with translate_write_errors(self._path):
            for future, _ in self._futures:
                future.result()
            if self.disk_error:
                if self._num_frames_muxed < self.min_kept_frames:
                    raise self.disk_error
                self.num_frames = self._num_frames_muxed
            self._container.mux(
                [packet for packet in self._audio_packets if get_packet_time(packet) < self.num_frames / FPS]
            )
            self._container.close()
            self._reservation.release_unused()
            self._temp_path.replace(self._path)

    def _submit_audio(self, function: Callable[..., None], *arguments: object) -> None:
        self._last_audio_future = self._submit_encoding(self._audio_executor, function, *arguments)

    def _submit_video(self, function: Callable[..., list[av.Packet]], *arguments: object) -> None:
        video_future = self._video_executor.submit(function, *arguments)
        self._submit_encoding(self._mux_executor, self._mux_interleaved, video_future, self._last_audio_future)

    def _submit_encoding(
        self, executor: ThreadPoolExecutor, function: Callable[..., None], *arguments: object
    ) -> Future[None]:
        with translate_write_errors(self._path):
            # Check finished futures, so that a full disk stops the run immediately.
            while self._futures and (
                self._futures[0][0].done() or self.num_frames_added - self._futures[0][1] > _MAX_QUEUED_FRAMES
            ):
                self._futures[0][0].result()
                self._futures.popleft()
        self._futures.append((future := executor.submit(function, *arguments), self.num_frames_added))
        return future

    def _encode_frame(self, stream: Any, frame: av.VideoFrame | av.AudioFrame | None) -> list[av.Packet]:
        return stream.encode(frame)

    def _encode_audio(self, waveform: np.ndarray, start_index: int) -> None:
        frame = self._limiter.make_frame(waveform, start_index)
        self._audio_packets.extend(self._encode_frame(self._audio_stream, frame))

    def _encode_video(self, yuv: np.ndarray, start_index: int) -> list[av.Packet]:
        packets = []
        for index, planes in enumerate(yuv, start_index):
            frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(planes), "yuv420p")
            frame.pts, frame.time_base = index, Fraction(1, FPS)
            packets += self._encode_frame(self._video_stream, frame)
        return packets

    def _mux_interleaved(self, video_future: Future[list[av.Packet]], audio_future: Future[None]) -> None:
        """Interleave the audio packets with those of `video_future`, so that the clip plays while it downloads."""
        audio_future.result()
        for packet in video_future.result():
            if self.disk_error:
                return
            self._video_packets.append(packet)
            # B-frames follow the later frame that they refer to, and the file may end only where none is missing.
            last_index = max(round((each.pts or 0) * each.time_base * FPS) for each in self._video_packets)
            if last_index < self._num_frames_muxed + len(self._video_packets):
                self._mux_frame_group()

    def _mux_frame_group(self) -> None:
        packets, audio_packets = [], []
        for packet in self._video_packets:
            while self._audio_packets and get_packet_time(self._audio_packets[0]) <= get_packet_time(packet):
                audio_packets.append(self._audio_packets.popleft())
                packets.append(audio_packets[-1])
            packets.append(packet)
        try:
            self._container.start_encoding()  # the first call creates the file
            self._reservation.reserve_packets(sum(packet.size for packet in packets), len(self._video_packets))
        except OSError as error:
            self._audio_packets.extendleft(reversed(audio_packets))
            self.disk_error = make_write_error(self._path, error)
            return
        self._container.mux(packets)
        self._num_frames_muxed += len(self._video_packets)
        self._video_packets = []


def get_packet_time(packet: av.Packet) -> float:
    return float((packet.dts or 0) * packet.time_base)
