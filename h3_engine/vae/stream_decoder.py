"""Decodes a stream's latents to segments as they arrive, with the same result as decoding the whole clip."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3Audio
from torch import Tensor

from h3_engine.geometry import (
    CHUNK_FRAMES,
    CHUNK_LATENTS,
    OVERLAP_FRAMES,
    OVERLAP_LATENTS,
    SAMPLES_PER_LATENT,
    count_audio_latents,
    count_audio_samples,
    count_waveform_latents,
)
from h3_engine.vae.decoder import StreamableDecoder, decode_audio

# Audio latents that are decoded on each side of a segment and then cropped. The decoder's receptive field is 29, but
# on the released weights those beyond 17 are reported to change no sample by more than 2.5e-6.
AUDIO_MARGIN_LATENTS = 17


class StreamDecoder:
    """Buffers only the latents that later segments need."""

    def __init__(
        self, video_decoder: StreamableDecoder, audio_vae: AutoencoderKLMiniMaxH3Audio, num_frames: int
    ) -> None:
        self._decode_frames = video_decoder.make_segment_decoder()
        self._audio_vae, self._num_frames = audio_vae, num_frames
        self._num_decoded_frames = 0
        self._video_buffer: Tensor | None = None  # starts at the next segment
        self._audio_buffer: Tensor | None = None
        self._audio_offset = 0  # the index of the first latent in `_audio_buffer`

    def add_latents(self, video: Tensor, audio: Tensor) -> list[tuple[Tensor, Callable[[], Tensor]]]:
        """Return the segments that are now complete: RGB (3, 17 or finally 22, height, width), and an audio decoder.

        That function returns (2, samples) on the CPU. Launching its many small kernels takes longer than running them,
        so enqueue other GPU work before calling it.
        """
        video = video if self._video_buffer is None else torch.cat([self._video_buffer, video], 2)
        audio = audio if self._audio_buffer is None else torch.cat([self._audio_buffer, audio], 2)
        segments: list[tuple[Tensor, Callable[[], Tensor]]] = []
        while video.shape[2] >= OVERLAP_LATENTS:
            is_last = self._num_decoded_frames + OVERLAP_FRAMES == self._num_frames
            end_frame = self._num_frames if is_last else self._num_decoded_frames + CHUNK_FRAMES
            start_sample, end_sample = count_audio_samples(self._num_decoded_frames), count_audio_samples(end_frame)
            end_latent = count_waveform_latents(end_sample) + AUDIO_MARGIN_LATENTS
            num_latents = min(end_latent, count_audio_latents(self._num_frames)) - self._audio_offset
            if audio.shape[2] < num_latents:
                break
            _get_side_stream(audio.device).wait_stream(torch.get_device_module(audio.device).current_stream())
            offset = self._audio_offset * SAMPLES_PER_LATENT
            samples = range(start_sample - offset, end_sample - offset)
            frames = self._decode_frames(video[:, :, :OVERLAP_LATENTS], is_last)
            segments.append((frames, partial(self._decode_waveform, audio[:, :, :num_latents], samples)))

            next_offset = max(0, end_sample // SAMPLES_PER_LATENT - AUDIO_MARGIN_LATENTS)
            video, audio = video[:, :, CHUNK_LATENTS:], audio[:, :, next_offset - self._audio_offset :]
            self._num_decoded_frames, self._audio_offset = end_frame, next_offset
        self._video_buffer, self._audio_buffer = video, audio
        return segments

    def _decode_waveform(self, latents: Tensor, samples: range) -> Tensor:
        """Run on a side stream, which does not wait for work that was enqueued after `latents`."""
        with torch.get_device_module(latents.device).stream(_get_side_stream(latents.device)):
            waveform = decode_audio(self._audio_vae, latents).cpu()[:, samples.start :]
        return F.pad(waveform, (0, len(samples) - waveform.shape[1]))  # crops, or pads the last segment


@cache
def _get_side_stream(device: torch.device) -> Any:
    """Return one stream per device, since the allocator caches memory for each stream separately."""
    return torch.get_device_module(device).Stream(priority=-1)
