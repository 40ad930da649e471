"""Crops a decoded window to its output range, and restores the frames and audio that the request keeps."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from h3_engine.geometry import GRID, SAMPLES_PER_LATENT, TAIL_FRAMES, Window, count_audio_samples, get_frames_per_latent
from h3_engine.plan.conditions import SoundtrackCondition, SourceVideoCondition
from h3_engine.vae.decoder import cross_fade

_FADE_SAMPLES = 320  # 10 ms, over which generated audio replaces the soundtrack


class WindowBlender:
    """Hides the joins between windows for the add-on decoders, whose output depends on a whole window's latents.

    A window's last 5 frames are the first that the next window outputs, so one decoding fades into the other.
    """

    def __init__(self, tail_frames: Tensor | None) -> None:
        self.tail_frames = tail_frames  # of the previous window, on any device

    def blend_window(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield a window's RGB `batches`, which have 17 frames each and finally 5."""
        batch = None
        for index, batch in enumerate(batches):
            if index == 1 and self.tail_frames is not None:  # batch 0 is overlap that the window does not output
                batch[:, :TAIL_FRAMES] = cross_fade(self.tail_frames.to(batch), batch[:, :TAIL_FRAMES])
            yield batch
        self.tail_frames = batch


def get_output_samples(window: Window) -> slice:
    """Return the window's samples that go into the mp4, rounded on the whole video's timeline so that they add up."""
    offset = window.audio_range.start * SAMPLES_PER_LATENT
    frames = window.output_range
    return slice(*(count_audio_samples(window.start + frame) - offset for frame in (frames.start, frames.stop)))


def composite_audio(decoded: np.ndarray, soundtrack: SoundtrackCondition | None, window: Window) -> np.ndarray:
    """Return the output samples: `soundtrack` where it is kept, and `decoded` elsewhere."""
    samples = get_output_samples(window)
    if soundtrack is None:
        return decoded[:, samples.start :] if window.output_range.stop == window.num_frames else decoded[:, samples]
    weight = _compute_generated_weight(soundtrack.conditioning_mask)
    decoded = np.pad(decoded, [(0, 0), (0, SAMPLES_PER_LATENT)])
    return (soundtrack.waveform * (1 - weight) + decoded * weight)[:, samples]


def _compute_generated_weight(conditioning_mask: np.ndarray) -> np.ndarray:
    """Return the generated audio's weight per sample: 0 where the soundtrack is kept, rising to 1 over a fade.

    Like `SoundtrackCondition.waveform`, it is one latent longer than the mask.
    """
    is_generated = np.append(~conditioning_mask, ~conditioning_mask[-1]).repeat(SAMPLES_PER_LATENT)
    padded = np.pad(is_generated, _FADE_SAMPLES, "edge").astype(np.float32)
    # The generated samples within _FADE_SAMPLES of each: _FADE_SAMPLES + 1 at the first generated one, then one more.
    neighbor_counts = np.convolve(padded, np.ones(2 * _FADE_SAMPLES + 1, np.float32), "valid")
    return (neighbor_counts / _FADE_SAMPLES - 1 - 1 / _FADE_SAMPLES).clip(0, 1) * is_generated


def crop_frames(batches: Iterable[Tensor], window: Window) -> Iterator[Tensor]:
    """Yield the frames in `window.output_range`, from batches (3, frames, height, width) that cover the window."""
    offset, output_range = 0, window.output_range
    for batch in batches:
        cropped = batch[:, max(0, output_range.start - offset) : max(0, output_range.stop - offset)]
        offset += batch.shape[1]
        if cropped.shape[1]:
            yield cropped


def load_source_frames(source: SourceVideoCondition, start: int, num_frames: int, device: torch.device) -> Tensor:
    """Return float32 RGB (3, frames, height, width)."""
    return torch.tensor(source.frames[start : start + num_frames], device=device).permute(3, 0, 1, 2) / 255


def composite_frames(batches: Iterable[Tensor], source: SourceVideoCondition) -> Iterator[Tensor]:
    """Outside the regenerated region, replace the VAE's reconstruction with the source's own pixels."""
    frame_mask = torch.tensor(source.time_mask.repeat(get_frames_per_latent(len(source.frames))))
    pixel_mask = torch.tensor(source.spatial_mask.repeat(GRID, 0).repeat(GRID, 1))
    offset = 0
    for batch in batches:
        num_frames, device = batch.shape[1], batch.device
        is_generated = frame_mask[offset : offset + num_frames, None, None].to(device) & pixel_mask.to(device)
        yield torch.where(is_generated, batch, load_source_frames(source, offset, num_frames, device))
        offset += num_frames
