"""The synthetic scenes: one colored shape bounces on the floor, and a tone plays at each landing.

The shape moves left, right or not at all horizontally. The x axis wraps around.
"""

import random
from dataclasses import dataclass
from itertools import product

import numpy as np

from h3_engine import geometry
from h3_engine.geometry import CHUNK_FRAMES, FPS, GRID, SAMPLE_RATE
from h3_engine.schema.resolution import MINIATURE_CANVAS

WIDTH, HEIGHT = MINIATURE_CANVAS
RADIUS, BOUNCE_HEIGHT = 14, 28  # pixels
# One bounce and one patch of horizontal motion per VAE chunk, so a chunk's latents are the previous chunk's, shifted.
BOUNCE_FRAMES, PIXELS_PER_FRAME = CHUNK_FRAMES, GRID / CHUNK_FRAMES
LOOP_FRAMES = BOUNCE_FRAMES * WIDTH // GRID  # the period of a complete scene
NUM_PHASES = 4 * BOUNCE_FRAMES
TONE_HZ, TONE_AMPLITUDE, TONE_DECAY_SECONDS = 440, 0.5, 0.1

# Corners of the RGB cube on black, so that the decoder's output clamp sharpens the edges.
COLORS = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "cyan": (0, 1, 1),
    "magenta": (1, 0, 1),
}
SHAPES = ("ball", "square")
DIRECTIONS = {"left": -1, "right": 1, "spot": 0}


@dataclass(frozen=True)
class Subject:
    """The attributes that a prompt can specify."""

    color: str
    shape: str
    direction: str


@dataclass(frozen=True)
class Scene:
    subject: Subject
    start_x: float  # of the center, at frame 0
    phase: int  # time of the first landing, in units of BOUNCE_FRAMES / NUM_PHASES


SUBJECTS = tuple(Subject(*attributes) for attributes in product(COLORS, SHAPES, DIRECTIONS))
HELD_OUT_SUBJECTS = SUBJECTS[::7]  # one per color; excluded from transformer training
TRAIN_SUBJECTS = tuple(subject for subject in SUBJECTS if subject not in HELD_OUT_SUBJECTS)


def sample_scene(subject: Subject, rng: random.Random) -> Scene:
    return Scene(subject, rng.uniform(0, WIDTH), rng.randrange(NUM_PHASES))


def get_bounce_progress(scene: Scene, frame_indices: np.ndarray) -> np.ndarray:
    """Return the time since the last landing as a fraction of a bounce, in [0, 1)."""
    return (frame_indices / BOUNCE_FRAMES - scene.phase / NUM_PHASES) % 1


def get_centers(scene: Scene, frame_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    progress = get_bounce_progress(scene, frame_indices)
    x = (scene.start_x + DIRECTIONS[scene.subject.direction] * PIXELS_PER_FRAME * frame_indices) % WIDTH
    return x, HEIGHT - RADIUS - BOUNCE_HEIGHT * 4 * progress * (1 - progress)


def wrap_x_offset(offset: np.ndarray) -> np.ndarray:
    """Wrap a signed horizontal offset into [-WIDTH / 2, WIDTH / 2)."""
    return (offset + WIDTH / 2) % WIDTH - WIDTH / 2


def rasterize_shape(shape: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return float32 (frames, HEIGHT, WIDTH): the fraction of each pixel that `shape`, centered at (x, y), covers."""
    column_centers, row_centers = np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5
    x_offsets, y_offsets = wrap_x_offset(column_centers - x[:, None]), row_centers - y[:, None]
    dx, dy = abs(x_offsets[:, None, :]).astype(np.float32), abs(y_offsets[:, :, None]).astype(np.float32)
    distance = np.sqrt(dx**2 + dy**2) if shape == "ball" else np.maximum(dx, dy)
    return (RADIUS + 0.5 - distance).clip(0, 1)


def render_frames(scene: Scene, frame_indices: np.ndarray) -> np.ndarray:
    """Return uint8 RGB (frames, HEIGHT, WIDTH, 3)."""
    alpha = (rasterize_shape(scene.subject.shape, *get_centers(scene, frame_indices)) * 255 + 0.5).astype(np.uint8)
    return np.stack([alpha * channel for channel in COLORS[scene.subject.color]], axis=-1)


def get_envelope(scene: Scene, seconds: np.ndarray) -> np.ndarray:
    """Return the tone's amplitude at the times `seconds`."""
    elapsed = get_bounce_progress(scene, seconds * FPS) * BOUNCE_FRAMES / FPS
    return TONE_AMPLITUDE * np.minimum(elapsed / 0.004, 1) * np.exp(-elapsed / TONE_DECAY_SECONDS)


def render_audio(scene: Scene, num_frames: int) -> np.ndarray:
    """Return float32 (2, samples)."""
    seconds = np.arange(geometry.count_audio_samples(num_frames)) / SAMPLE_RATE
    tone = np.sin(2 * np.pi * TONE_HZ * seconds)
    channel = get_envelope(scene, seconds) * tone
    return np.tile(channel, (2, 1)).astype(np.float32)
