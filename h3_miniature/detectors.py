"""Detect a scene's attributes from pixels and audio samples. Frames are uint8 (frames, height, width, 3)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from h3_engine.geometry import FPS, SAMPLE_RATE
from h3_miniature import scenes
from h3_miniature.scenes import BOUNCE_FRAMES

_PEAK_RADIUS = BOUNCE_FRAMES // 3  # a landing or tone onset is the maximum within this many frames on each side
_HOP_SAMPLES = 320  # 10 ms per envelope value


def get_foreground(frames: np.ndarray) -> np.ndarray:
    return (frames[..., 0] | frames[..., 1] | frames[..., 2]) > 127  # NumPy reduces a short last axis slowly


def detect_centers(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the foreground's x and y in each frame. x is a circular mean, since that axis wraps around."""
    mask = get_foreground(frames)
    height, width = mask.shape[1:]
    angle = np.angle(mask.sum(1) @ np.exp(2j * np.pi * (np.arange(width) + 0.5) / width))
    return angle / (2 * np.pi) % 1 * width, mask.sum(2) @ (np.arange(height) + 0.5) / mask.sum((1, 2)).clip(1)


def detect_color(frames: np.ndarray) -> str | None:
    """Return the color of over 80% of the foreground pixels, or None."""
    pixels = frames[get_foreground(frames)] > 127
    matches = (name for name, rgb in scenes.COLORS.items() if (pixels == rgb).all(1).sum() > 0.8 * len(pixels))
    return next(matches, None)


def detect_shape(frames: np.ndarray) -> str | None:
    """Return the shape whose mean intersection over union with the foreground is highest and over 0.7, or None."""
    foreground, centers = get_foreground(frames), detect_centers(frames)

    def compute_iou(shape: str) -> float:
        template = scenes.rasterize_shape(shape, *centers) > 0.5
        return float(((foreground & template).sum((1, 2)) / (foreground | template).sum((1, 2))).mean())

    iou, name = max((compute_iou(name), name) for name in scenes.SHAPES)
    return name if iou > 0.7 else None


def detect_direction(frames: np.ndarray) -> str | None:
    """Return the direction whose velocity is within PIXELS_PER_FRAME / 3 of the mean velocity, or None."""
    velocity = scenes.wrap_x_offset(np.diff(detect_centers(frames)[0])).mean() / scenes.PIXELS_PER_FRAME
    matches = (name for name, sign in scenes.DIRECTIONS.items() if abs(velocity - sign) < 1 / 3)
    return next(matches, None) if get_foreground(frames).any() else None


def detect_subject(frames: np.ndarray) -> tuple[str | None, str | None, str | None]:
    """Return the color, shape and direction, in the order of `Subject`'s fields."""
    return detect_color(frames), detect_shape(frames), detect_direction(frames)


def detect_landings(frames: np.ndarray) -> np.ndarray:
    """Return the frame indices at which the shape is lowest and in the lower half of its trajectory."""
    min_y = scenes.HEIGHT - scenes.RADIUS - scenes.BOUNCE_HEIGHT / 2
    return _find_peaks(detect_centers(frames)[1], _PEAK_RADIUS, min_y)


def detect_onsets(audio: np.ndarray) -> np.ndarray:
    """Return the times, in frames, at which the envelope of (2, samples) rises by TONE_AMPLITUDE / 5 in 30 ms."""
    mono = audio.mean(0)
    envelope = np.abs(mono[: len(mono) // _HOP_SAMPLES * _HOP_SAMPLES]).reshape(-1, _HOP_SAMPLES).max(1)
    hops_per_frame = SAMPLE_RATE / FPS / _HOP_SAMPLES
    peaks = _find_peaks(envelope[3:] - envelope[:-3], round(_PEAK_RADIUS * hops_per_frame), scenes.TONE_AMPLITUDE / 5)
    return (peaks + 2) / hops_per_frame


def match_onsets(frames: np.ndarray, audio: np.ndarray) -> list[bool]:
    """Return, per landing, whether a tone starts within two frames of it, followed by False for each extra tone.

    Events within _PEAK_RADIUS of either end are ignored, since their counterpart may lie outside the clip.
    """
    landings, onsets = detect_landings(frames), detect_onsets(audio)
    inner_landings, inner_onsets = (
        times[(times >= _PEAK_RADIUS) & (times < len(frames) - _PEAK_RADIUS)] for times in (landings, onsets)
    )
    matches = [bool((np.abs(onsets - time) <= 2).any()) for time in inner_landings]
    num_unmatched_onsets = sum(not (np.abs(landings - time) <= 2).any() for time in inner_onsets)
    return matches + [False] * max(0, num_unmatched_onsets - matches.count(False)) or [False]


def matches_image(frame: np.ndarray, image: np.ndarray) -> bool:
    """Return whether `frame` has the shape and color of `image`, within 4 pixels of the same position."""
    x, y = detect_centers(np.stack([frame, image]))
    actual = frame[None]
    expected = image[None]
    is_near = np.hypot(scenes.wrap_x_offset(x[0] - x[1]), y[0] - y[1]) <= 4
    return bool(
        is_near and detect_color(actual) == detect_color(expected) and detect_shape(actual) == detect_shape(expected)
    )


def is_smooth_at(frames: np.ndarray, index: int) -> bool:
    """Return whether the difference between frames `index - 1` and `index` is at most the largest within a bounce."""
    differences = np.abs(np.diff(frames.astype(np.int16), axis=0)).mean((1, 2, 3))
    neighbors = np.delete(differences[index - 1 - BOUNCE_FRAMES : index + BOUNCE_FRAMES], BOUNCE_FRAMES)
    return bool(differences[index - 1] <= neighbors.max())


def _find_peaks(values: np.ndarray, radius: int, threshold: float) -> np.ndarray:
    windows = sliding_window_view(np.pad(values, radius, constant_values=-np.inf), 2 * radius + 1)
    return np.flatnonzero((windows.argmax(1) == radius) & (values > threshold))
