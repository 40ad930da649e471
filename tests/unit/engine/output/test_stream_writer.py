"""The stream writer, on synthetic events."""

import gc
import json
import threading
import tracemalloc
from dataclasses import asdict, replace

import av
import numpy as np
import pytest
import torch

from h3_engine.errors import GenerationError, InputError
from h3_engine.geometry import FPS, SAMPLE_RATE, count_audio_samples
from h3_engine.media.fmp4 import Segment
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.media.mp4_metadata import read_settings
from h3_engine.media.yuv import rgb_to_yuv420
from h3_engine.output.interruption import CancelledError
from h3_engine.output.report import Report
from h3_engine.output.stream_writer import write_stream
from h3_engine.planning.planner import plan_request
from h3_engine.schema.events import DecodedAudio, DecodedFrames, Progress, TaskFinished
from h3_engine.schema.request import PromptChange, StreamRequest
from tests.support.disk import limit_file_size
from tests.support.media_files import (
    decode_audio_with_ffmpeg,
    decode_frames_with_ffmpeg,
    make_indexed_frame,
    read_frame_indices,
    run_ffprobe,
)

NUM_FRAMES = 4 * 17 + 5
SAMPLE_TIMES = np.arange(count_audio_samples(NUM_FRAMES)) / SAMPLE_RATE
TONE = np.tile(0.5 * np.sin(2 * np.pi * 440 * SAMPLE_TIMES), (2, 1)).astype(np.float32)
RGB = np.stack([make_indexed_frame(index) for index in range(NUM_FRAMES)])
YUV = rgb_to_yuv420(torch.from_numpy(RGB).permute(3, 0, 1, 2) / 255).numpy()
DISCLOSURE = "AI-generated with MiniMax H3"


@pytest.fixture(scope="module")
def plan(checkpoint, settings):
    request = StreamRequest("A <b>fox</b>.", "128x64", 3, 2**63 - 1, prompt_changes=(PromptChange(1.5, "雨\nfalls."),))
    plan = plan_request(replace(request, embed_prompt=True), checkpoint, settings)
    assert plan.output.num_frames == NUM_FRAMES
    return plan


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.mp4"


@pytest.fixture
def segment_directory(tmp_path):
    return tmp_path / "segments"


@pytest.fixture
def start_writer(plan, checkpoint, settings, output, segment_directory):
    def start(events, *, plan=plan, directory=segment_directory, cancel_event=None):
        finished = TaskFinished({}, ())
        return write_stream(plan, events, output, directory, checkpoint, settings.quant, finished, cancel_event)

    return start


def iter_events(waveform=TONE):
    for start, stop in ((0, 17), (17, 34), (34, 51), (51, NUM_FRAMES)):
        yield Progress("sample", start, NUM_FRAMES)
        yield DecodedAudio(waveform[:, count_audio_samples(start) : count_audio_samples(stop)])
        yield DecodedFrames(YUV[start:stop])
    yield TaskFinished({"sample": 1.0}, ())


def iter_truncated_events(error):
    """Yield two segments and the audio of the third, then raise `error`, if any."""
    yield from list(iter_events())[:8]
    if error:
        raise error


def read_until_report(writer):
    segments = []
    for event in writer:
        if isinstance(event, Report):
            return segments, event
        if isinstance(event, Segment):
            segments.append(event)
    pytest.fail("The writer yielded no Report.")


def read_packets(path, stream_type):
    with av.open(path) as container:
        packets = container.demux(**{stream_type: 0})
        return [(packet.pts * packet.time_base, bytes(packet)) for packet in packets if packet.size and packet.pts >= 0]


def assert_mp4_is_finalized(path, num_frames):
    assert read_frame_indices(decode_frames_with_ffmpeg(path, 128, 64)) == list(range(num_frames))
    info = run_ffprobe(path)
    assert info["streams"][1]["duration_ts"] == count_audio_samples(num_frames)
    assert info["format"]["tags"]["description"] == DISCLOSURE
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert not list(path.parent.rglob(".*"))  # temporary files are hidden


def test_complete_stream_writes_mp4(start_writer, output):
    *_, report = start_writer(iter_events())
    assert (report.frames, report.complete, report.stage_seconds) == (NUM_FRAMES, True, {"sample": 1.0})
    assert_mp4_is_finalized(output, NUM_FRAMES)
    assert np.abs(decode_audio_with_ffmpeg(output)[:, : TONE.shape[1]] - TONE)[:, 1024:-1024].max() < 0.02


def test_segments_hold_packets_of_mp4(start_writer, output, segment_directory):
    segments, _ = read_until_report(start_writer(iter_events()))
    assert [segment.path for segment in segments] == sorted(segment_directory.iterdir())
    for stream_type in ("video", "audio"):
        packets = [packet for segment in segments for packet in read_packets(segment.path, stream_type)]
        assert packets == read_packets(output, stream_type)


def test_each_segment_decodes_independently(start_writer):
    segments, _ = read_until_report(start_writer(iter_events()))
    ranges = [(segment.index, round(segment.start * FPS), round(segment.seconds * FPS)) for segment in segments]
    assert ranges == [(0, 0, 17), (1, 17, 17), (2, 34, 17), (3, 51, 22)]
    for segment, (_, start, num_frames) in zip(segments, ranges, strict=True):
        with av.open(segment.path) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
            assert container.metadata["description"] == DISCLOSURE
        assert read_frame_indices(frames) == list(range(start, start + num_frames))


def test_loud_audio_has_no_clipping_or_clicks(start_writer, output, tmp_path):
    crescendo = (TONE + 0.5) * np.linspace(0.3, 2, TONE.shape[1], dtype=np.float32)  # the gain falls in each segment
    list(start_writer(iter_events(crescendo), directory=None))
    assert list(tmp_path.iterdir()) == [output]
    waveform = decode_audio_with_ffmpeg(output)
    assert 0.7 < np.abs(waveform).max() <= 1
    assert np.abs(np.diff(waveform[:, 1024 : TONE.shape[1] - 1024])).max() < 0.08  # the tone's own slope is 0.04


def test_segment_is_yielded_before_next_event(start_writer):
    assert [type(event) for event in start_writer(iter_events())] == [Progress, Segment] * 4 + [Report]


@pytest.mark.parametrize(
    ("error", "expected_type", "message"),
    [
        (GenerationError("No more."), GenerationError, r"No more\. The first 1\.42 s are kept in out\.mp4"),
        (MemoryError("Full."), MemoryError, r"^Full\.$"),
        (None, GenerationError, "ended before its stream was complete"),
    ],
)
def test_failed_run_keeps_finished_segments(start_writer, output, error, expected_type, message):
    writer = start_writer(iter_truncated_events(error))
    segments, report = read_until_report(writer)
    assert (len(segments), report.frames, report.complete) == (2, 34, False)
    with pytest.raises(expected_type, match=message):
        next(writer)
    assert_mp4_is_finalized(output, 34)


def test_keyboard_interrupt_keeps_finished_segments(start_writer, output):
    with pytest.raises(KeyboardInterrupt):
        read_until_report(start_writer(iter_truncated_events(KeyboardInterrupt())))
    assert_mp4_is_finalized(output, 34)


def test_closing_before_first_segment_leaves_no_mp4(start_writer, output):
    writer = start_writer(iter_events())
    next(writer)
    writer.close()
    assert not output.exists()


def test_closing_keeps_finished_segments(start_writer, output):
    writer = start_writer(iter_events())
    next(event for event in writer if isinstance(event, Segment))
    writer.close()
    assert_mp4_is_finalized(output, 17)


def test_cancel_event_closes_events_and_yields_report(start_writer, output):
    events, cancel_event = iter_events(), threading.Event()
    writer = start_writer(events, cancel_event=cancel_event)
    next(event for event in writer if isinstance(event, Segment))
    cancel_event.set()
    report = next(writer)
    assert next(events, None) is None
    assert (report.frames, report.complete) == (17, False)
    with pytest.raises(CancelledError):
        next(writer)
    assert_mp4_is_finalized(output, 17)


def test_segment_write_failure_keeps_mp4(start_writer, output, segment_directory):
    writer = start_writer(iter_events())
    next(event for event in writer if isinstance(event, Segment))
    (segment_directory / "segment-00001.mp4").mkdir()
    assert read_until_report(writer)[0] == []
    with pytest.raises(GenerationError, match=r"segment-00001\.mp4 could not be written"):
        next(writer)
    assert_mp4_is_finalized(output, 34)


def test_used_segment_directory_is_rejected(start_writer):
    list(start_writer(iter_events()))
    with pytest.raises(InputError, match="another stream's segments"):
        next(start_writer(iter_events()))


@pytest.mark.slow
def test_memory_is_constant(start_writer, plan):
    def count_packets():
        gc.collect()
        return sum(type(instance) is av.Packet for instance in gc.get_objects())

    traced_bytes, packet_counts, initial_packet_count = [], [], count_packets()

    def iter_long_stream():
        for index in range(60):
            num_samples = count_audio_samples(17 * index + 17) - count_audio_samples(17 * index)
            yield DecodedAudio(np.zeros((2, num_samples), np.float32))
            yield DecodedFrames(YUV[:17].copy())
            if index in (9, 59):
                packet_counts.append(count_packets() - initial_packet_count)
                traced_bytes.append(tracemalloc.get_traced_memory()[0])
        yield TaskFinished({}, ())

    tracemalloc.start()
    try:
        list(start_writer(iter_long_stream(), plan=replace(plan, output=replace(plan.output, num_frames=60 * 17))))
    finally:
        tracemalloc.stop()
    assert traced_bytes[1] - traced_bytes[0] < 2e6  # 50 segments are 20 MB
    assert packet_counts[1] < 200  # and 2,000 packets


@pytest.mark.parametrize("directory_name", [None, "segments"])
def test_full_disk_keeps_frames_that_fit(start_writer, output, tmp_path, directory_name):
    events, directory = [], directory_name and tmp_path / directory_name
    with limit_file_size(100_000), pytest.raises(GenerationError, match=r"could not be written .* are kept in out"):
        events.extend(start_writer(iter_events(), directory=directory))
    assert not events[-1].complete
    assert 0 < events[-1].frames < NUM_FRAMES
    assert read_frame_indices(decode_frames_with_ffmpeg(output, 128, 64)) == list(range(events[-1].frames))
    assert decode_audio_with_ffmpeg(output).shape[1] >= count_audio_samples(events[-1].frames)


def test_mp4_stores_stream_settings(start_writer, plan, output):
    list(start_writer(iter_events(), directory=None))
    stored = read_settings(output)
    assert json.loads(run_ffprobe(output)["format"]["tags"]["comment"])["version"] == 4
    assert (stored["prompt"], stored["canvas"], stored["seed"]) == ("A <b>fox</b>.", "128x64", 2**63 - 1)
    assert stored["stream"] == {
        "duration": 3,
        "opening": None,
        "prompt_changes": [{"seconds": 1.5, "prompt": "雨\nfalls."}],
        "recipe": asdict(plan.task.config),
    }


@pytest.mark.parametrize(
    "fields", [{"recipe": {"chunk": 0}}, {"recipe": []}, {"prompt_changes": ["x"]}, {"opening": 1}]
)
def test_corrupt_stream_settings_are_rejected(start_writer, output, tmp_path, fields):
    list(start_writer(iter_events(), directory=None))
    stored = read_settings(output)
    with Mp4Writer(tmp_path / "corrupt.mp4", 128, 64, 1, stored | {"stream": stored["stream"] | fields}) as writer:
        writer.add_audio(TONE)
        writer.add_frames(YUV[:1])
    with pytest.raises(InputError, match="damaged settings"):
        read_settings(tmp_path / "corrupt.mp4")
