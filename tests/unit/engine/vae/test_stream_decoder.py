import numpy as np
import pytest
import torch

from h3_engine import geometry
from h3_engine.sampling.chunks import split_into_chunks
from h3_engine.vae.decoder import FullDecoder, decode_audio
from h3_engine.vae.stream_decoder import StreamDecoder
from tests.support.generation import make_generator


@pytest.mark.parametrize("chunk_size", [5, 1, 3, 12])
@torch.no_grad()
def test_incremental_decoding_matches_whole_clip(model, chunk_size):
    components, num_frames, generator = model.engine.weights.components, 107, make_generator(chunk_size)
    video_decoder, audio_vae = FullDecoder(components["vae"]), components["audio_vae"]
    video = torch.randn(1, 24, geometry.count_video_latents(num_frames), 2, 4, generator=generator)
    audio = torch.randn(2, 32, geometry.count_audio_latents(num_frames), generator=generator)
    decoder, chunks = StreamDecoder(video_decoder, audio_vae, num_frames), split_into_chunks(num_frames, chunk_size)
    segments_by_chunk = [decoder.add_latents(video[:, :, chunk.video], audio[:, :, chunk.audio]) for chunk in chunks]
    frames, audio_decoders = zip(*(segment for segments in segments_by_chunk for segment in segments), strict=True)
    waveforms = [decode_waveform() for decode_waveform in audio_decoders]

    assert torch.equal(torch.cat(frames, 1), torch.cat(list(video_decoder.iter_frames(video)), 1))
    expected, actual = decode_audio(audio_vae, audio), torch.cat(waveforms, 1)
    assert (actual[:, : expected.shape[1]] - expected).abs().max() < 1e-5 * expected.abs().max()
    end_frames, end_samples = (np.cumsum([each.shape[1] for each in kind]).tolist() for kind in (frames, waveforms))
    assert [geometry.count_audio_samples(end) for end in end_frames] == end_samples
    if chunk_size == 5:  # the latency is one chunk
        assert list(map(len, segments_by_chunk)) == [0] + [1] * 6
