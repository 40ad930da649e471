"""Conversions between frames, pixels, audio samples, latents and tokens. They hold for every H3 checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

FPS = 24
SAMPLE_RATE = 32_000
SAMPLES_PER_LATENT = 800
PIXELS_PER_LATENT = 16
PATCH = 2  # a video token is a patch of 2x2 latents
GRID = PIXELS_PER_LATENT * PATCH  # pixels per token side; width and height are multiples of it
UPSCALE_FACTOR = 2  # per side

# A clip of n VAE chunks has 17n + 5 frames and 5n + 2 video latents.
CHUNK_FRAMES, TAIL_FRAMES = 17, 5
CHUNK_LATENTS, TAIL_LATENTS = 5, 2
OVERLAP_FRAMES = CHUNK_FRAMES + TAIL_FRAMES  # shared by consecutive windows
OVERLAP_LATENTS = CHUNK_LATENTS + TAIL_LATENTS

MAX_WINDOW_VAE_CHUNKS = 21
MAX_WINDOW_FRAMES = MAX_WINDOW_VAE_CHUNKS * CHUNK_FRAMES + TAIL_FRAMES
MAX_SEQ_LEN = 262_144


def round_frames_up(num_frames: int) -> int:
    """Round up to a valid clip length, 17n + 5."""
    return num_frames + (TAIL_FRAMES - num_frames) % CHUNK_FRAMES


def round_frames_down(num_frames: int) -> int:
    """Round down to a valid clip length, 17n + 5."""
    return num_frames - (num_frames - TAIL_FRAMES) % CHUNK_FRAMES


def count_video_latents(num_frames: int) -> int:
    """Count the latent frames of an image (1 frame) or of a clip of 17n + 5 frames."""
    return 1 if num_frames == 1 else (num_frames - TAIL_FRAMES) // CHUNK_FRAMES * CHUNK_LATENTS + TAIL_LATENTS


def count_clip_frames(num_latents: int) -> int:
    """Invert `count_video_latents` for a clip."""
    return (num_latents - TAIL_LATENTS) // CHUNK_LATENTS * CHUNK_FRAMES + TAIL_FRAMES


def get_frames_per_latent(num_frames: int) -> list[int]:
    """Return the number of frames that each video latent of a clip covers."""
    return [4 if index % CHUNK_LATENTS else 1 for index in range(count_video_latents(num_frames))]


def count_audio_samples(num_frames: int) -> int:
    return round(num_frames * SAMPLE_RATE / FPS)


def count_audio_latents(num_frames: int) -> int:
    """Count the audio latents per stereo channel that accompany `num_frames` frames."""
    return round(num_frames * SAMPLE_RATE / (SAMPLES_PER_LATENT * FPS))


def count_overlap_audio_latents(window_start: int) -> int:
    """Count the audio latents in the overlap of a window that starts at frame `window_start`."""
    return count_audio_latents(window_start + OVERLAP_FRAMES) - count_audio_latents(window_start)


def count_waveform_latents(num_samples: int) -> int:
    """Count the latents per stereo channel of a waveform. The encoder pads the last one."""
    return -(-num_samples // SAMPLES_PER_LATENT)


def count_video_tokens(num_frames: int, height: int, width: int) -> int:
    return count_video_latents(num_frames) * (height // GRID) * (width // GRID)


def count_clip_tokens(num_frames: int, height: int, width: int) -> int:
    """Count a clip's video tokens and its stereo audio tokens."""
    return count_video_tokens(num_frames, height, width) + 2 * count_audio_latents(num_frames)


def get_latent_shape(num_frames: int, height: int, width: int) -> tuple[int, int, int]:
    return count_video_latents(num_frames), height // PIXELS_PER_LATENT, width // PIXELS_PER_LATENT


@dataclass(frozen=True)
class Window:
    """The frames of a video that are denoised together, and which of them are written to the mp4."""

    start: int  # a frame index, a multiple of 17
    num_frames: int
    output_range: range  # relative to `start`
    max_text_tokens: int | None = None  # over all windows, so that a prompt's length does not shift media positions

    @classmethod
    def from_length(cls, num_frames: int) -> "Window":
        """Return the only window of a clip of `num_frames` frames."""
        return cls(0, num_frames, range(num_frames))

    @property
    def audio_range(self) -> range:
        """Audio latent indices, rounded on the video's timeline and not the window's, so that audio cannot drift."""
        return range(count_audio_latents(self.start), count_audio_latents(self.start + self.num_frames))


def chain_windows(start: int, chunk_counts: Sequence[int], has_more: bool) -> list[Window]:
    """Return overlapping windows of the given numbers of VAE chunks. `has_more` says that another window follows.

    A window's last 5 frames are output by the next window, which blends them as one decode of the full video would.
    """
    windows = []
    for index, num_chunks in enumerate(chunk_counts):
        num_frames = num_chunks * CHUNK_FRAMES + TAIL_FRAMES
        has_next = has_more or index < len(chunk_counts) - 1
        output_range = range(CHUNK_FRAMES if start else 0, num_frames - has_next * TAIL_FRAMES)
        windows.append(Window(start, num_frames, output_range))
        start += num_frames - OVERLAP_FRAMES
    return windows


def get_replay_windows(num_frames: int) -> list[Window]:
    """Return the windows in which saved latents of 17n + 5 frames are decoded before their extension."""
    num_full, remainder = divmod(num_frames // CHUNK_FRAMES - 1, MAX_WINDOW_VAE_CHUNKS - 1)
    last = [remainder + 1] if remainder or not num_full else []
    return chain_windows(0, [MAX_WINDOW_VAE_CHUNKS] * num_full + last, has_more=True)
