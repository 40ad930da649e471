import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from h3_engine.sampling.chunks import build_chunk_layout, get_context_chunks, split_into_chunks
from h3_engine.schema.stream_config import StreamConfig
from tests.support.causal_reference import LATENT_SIZE, get_clip_positions


def test_default_chunks_match_raven():
    chunks = split_into_chunks(124, StreamConfig().chunk)
    assert [chunk.audio.start for chunk in chunks] + [chunks[-1].audio.stop] == [0, 29, 57, 85, 114, 142, 170, 199, 207]
    assert [len(chunk.video) for chunk in chunks] == [5] * 7 + [2]


def test_audio_boundaries_do_not_drift():
    starts = [chunk.audio.start for chunk in split_into_chunks(17 * 429 + 5, 5)]
    assert starts == [math.ceil(85 * index / 3) for index in range(430)]


def test_context_is_sink_and_window():
    contexts = [get_context_chunks(index, StreamConfig().window) for index in range(5)]
    assert contexts == [[], [0], [0, 1], [0, 1, 2], [0, 2, 3]]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(num_groups=st.integers(2, 30), chunk_size=st.integers(1, 35), num_prefix_latents=st.sampled_from([0, 5, 10]))
def test_chunks_partition_clip_positions(num_groups, chunk_size, num_prefix_latents):
    num_frames = 17 * num_groups + 5
    chunks = split_into_chunks(num_frames, chunk_size, num_prefix_latents)
    video_positions, audio_positions = get_clip_positions(7, num_frames)
    assert [index for chunk in chunks for index in chunk.video] == list(range(len(video_positions)))
    assert [index for chunk in chunks for index in chunk.audio] == list(range(audio_positions.shape[1]))
    for chunk in chunks:
        layout = build_chunk_layout(chunk, *LATENT_SIZE, 7)
        assert chunk.audio
        assert layout.num_tokens == chunk.count_tokens(*LATENT_SIZE)
        expected = video_positions[chunk.video].flatten(0, 1)
        torch.testing.assert_close(layout.positions[layout.video_indices], expected, atol=1e-9, rtol=0)
        assert torch.equal(layout.positions[layout.audio_indices], audio_positions[:, chunk.audio].flatten(0, 1))
