"""Writes mp4s by copying packets, without encoding any video."""

import heapq
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

import av
import numpy as np

from h3_engine.geometry import FPS, count_audio_samples
from h3_engine.media.aac import PeakLimiter, add_aac_stream, check_waveform
from h3_engine.media.containers import open_container
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.mp4 import MUXER_OPTIONS, get_packet_time, open_temp_mp4
from h3_engine.media.mp4_metadata import TAG, serialize_settings
from h3_engine.utils.atomic_files import translate_write_errors, write_atomically


def replace_settings(path: Path, settings: dict[str, Any]) -> None:
    """Replace the settings tag of the mp4 at `path`. A muxer accepts no tag once it has started."""
    with (
        translate_write_errors(path),
        write_atomically(path.absolute(), create_parents=False, fsync=False) as temp_path,
        av.open(f"file:{path.absolute()}") as original,
        av.open(f"file:{temp_path}", "w", format="mp4", container_options=MUXER_OPTIONS) as destination,
    ):
        destination.metadata.update(original.metadata | {TAG: serialize_settings(settings)})
        streams = {stream.type: destination.add_stream_from_template(stream, True) for stream in original.streams}
        packet: Any
        for packet in original.demux():
            if packet.size:  # empty packets only flush a decoder
                packet.stream = streams[packet.stream.type]
                destination.mux(packet)


class VideoCopyWriter:
    """A sink for audio, which it writes with the video stream of `video`. Its tags and other streams are left out.

    As with `Mp4Writer`, the audio is cut or padded to `num_frames`, and the file appears if the `with` block succeeds.
    """

    disk_error = None  # a full disk raises instead, since a copy is never kept in part

    def __init__(self, path: Path, video: MediaInfo, num_frames: int, settings: dict[str, Any]) -> None:
        assert video.video_stream_index is not None
        self._path = path
        self._video = video
        self._stream_index = video.video_stream_index
        self.num_frames = num_frames
        self._settings_tag = serialize_settings(settings)
        self._limiter = PeakLimiter()
        self._num_samples_added = 0
        self._encoded_chunks: list[Future[list[av.Packet]]] = []

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._container, self._temp_path = cleanup.enter_context(open_temp_mp4(self._path, self._settings_tag))
            with open_container(self._video.path) as source:
                template: Any = source.streams[self._stream_index]
                self._video_stream = self._container.add_stream_from_template(template, True)
            self._audio_stream = add_aac_stream(self._container)
            self._executor = ThreadPoolExecutor(1, "aac")
            cleanup.callback(self._executor.shutdown, cancel_futures=True)
            self._cleanup = cleanup.pop_all()
        return self

    def add_audio(self, waveform: np.ndarray) -> None:
        check_waveform(waveform)
        waveform = waveform[:, : self._count_missing_samples()].astype(np.float32, order="C", copy=False)
        if waveform.size:
            self._encoded_chunks.append(self._executor.submit(self._encode_audio, waveform, self._num_samples_added))
            self._num_samples_added += waveform.shape[1]

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self._cleanup:
            if error is None:
                self._finalize_file()

    def _count_missing_samples(self) -> int:
        return count_audio_samples(self.num_frames) - self._num_samples_added

    def _encode_audio(self, waveform: np.ndarray, start_index: int) -> list[av.Packet]:
        return self._audio_stream.encode(self._limiter.make_frame(waveform, start_index))

    def _finalize_file(self) -> None:
        self.add_audio(np.zeros((2, self._count_missing_samples()), np.float32))
        with translate_write_errors(self._path), closing(self._iter_video_packets()) as video_packets:
            packets = [packet for chunk in self._encoded_chunks for packet in chunk.result()]
            packets += self._audio_stream.encode(None)
            audio_packets = (packet for packet in packets if get_packet_time(packet) < self.num_frames / FPS)
            for packet in heapq.merge(video_packets, audio_packets, key=get_packet_time):
                self._container.mux(packet)
            self._container.close()
            self._temp_path.replace(self._path)

    def _iter_video_packets(self) -> Generator[av.Packet, None, None]:
        """A generator, so that `open_container` does not report the muxer's write errors as damage in the source."""
        with open_container(self._video.path) as source:
            for packet in source.demux(source.streams[self._stream_index]):
                if packet.size:
                    ticks = round(self._video.start_time / packet.time_base)
                    packet.pts, packet.dts = (
                        None if time is None else time - ticks for time in (packet.pts, packet.dts)
                    )
                    packet.stream = self._video_stream
                    yield packet
