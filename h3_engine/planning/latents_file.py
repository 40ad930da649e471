"""Saved latents: a safetensors file with `video` and `audio`, which are diffusers' `latents` and `audio_latents`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from h3_engine import geometry, limits
from h3_engine.errors import InputError
from h3_engine.schema.events import Latents
from h3_engine.schema.validators import validate_number
from h3_engine.utils.atomic_files import translate_write_errors, write_atomically
from h3_engine.utils.checksums import CHECKSUM_KEY, CHECKSUM_METADATA, is_damaged, write_checksum
from h3_engine.utils.fingerprints import compute_digest, compute_file_sha256
from h3_engine.utils.paths import check_input_file, get_display_name, make_corrupt_file_error
from h3_engine.weights.checkpoint import Checkpoint

METADATA = {"format": "h3-latents", "version": "1"}
_VAE_DIGEST_KEY = "autoencoders"  # optional in the metadata
_SOUNDTRACK_HASH_KEY, _SOUNDTRACK_END_KEY = "soundtrack_sha256", "soundtrack_end"  # likewise
_TIME_AXIS = 2


def save_latents(
    path: Path, windows: Sequence[Latents], checkpoint: Checkpoint, soundtrack_end: tuple[Path, float] | None = None
) -> None:
    """Write the concatenation of `windows`. Not through a memory map, which turns a full disk into SIGBUS.

    `soundtrack_end` is a locked soundtrack's file, and the time in it at which the latents end.
    """
    arrays = {
        name: np.ascontiguousarray(
            np.concatenate([getattr(window, name) for window in windows], _TIME_AXIS), np.float32
        )
        for name in ("video", "audio")
    }
    with translate_write_errors(path), write_atomically(path) as temp_path:
        metadata = get_latents_metadata(checkpoint) | CHECKSUM_METADATA
        if soundtrack_end is not None:
            soundtrack_path, seconds = soundtrack_end
            metadata |= {_SOUNDTRACK_HASH_KEY: compute_file_sha256(soundtrack_path), _SOUNDTRACK_END_KEY: str(seconds)}
        save_file(arrays, temp_path, metadata)
        write_checksum(temp_path)


def has_saved_latents(path: Path) -> bool:
    """Return whether `save_latents` of any version wrote `path`."""
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == METADATA["format"]
    except SafetensorError:
        return False


def read_soundtrack_end(path: Path, soundtrack_path: Path | None) -> tuple[bool, float | None]:
    """Return whether validated latents have a soundtrack and, if it is `soundtrack_path`, their end time in it."""
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    soundtrack_hash = metadata.get(_SOUNDTRACK_HASH_KEY)
    if soundtrack_hash is None or soundtrack_path is None or soundtrack_hash != compute_file_sha256(soundtrack_path):
        return soundtrack_hash is not None, None
    try:
        return True, validate_number("The end time", float(metadata[_SOUNDTRACK_END_KEY]), 0, limits.MAX_FILE_SECONDS)
    except (KeyError, ValueError, InputError):
        raise make_corrupt_file_error(path) from None


def check_latents_path(path: Path, clip: Path) -> None:
    if path.resolve() == clip.resolve():
        raise InputError(f"{path.name} is named for both the clip and its latents; give each its own file.")


def get_latents_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    return METADATA | {_VAE_DIGEST_KEY: _compute_vae_digest(checkpoint)}


def is_latents_file(path: Path) -> bool:
    """Detect the format by content: a safetensors file starts with the 8-byte length of its JSON header."""
    check_input_file(path, limits.MAX_FILE_BYTES)
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def read_latents(path: Path, checkpoint: Checkpoint) -> Latents:
    with _open_validated(path, checkpoint) as file:
        latents = Latents(file.get_tensor("video"), file.get_tensor("audio"))
    if not (np.isfinite(latents.video).all() and np.isfinite(latents.audio).all()):
        raise make_corrupt_file_error(path)
    if is_damaged(path):
        hint = f"extend its mp4 or, after an edit, remove its {CHECKSUM_KEY}"
        message = f"{get_display_name(path)} is damaged and does not match its checksum; {hint}."
        raise InputError(message, code="damaged_file")
    return latents


def read_latents_shapes(path: Path, checkpoint: Checkpoint) -> tuple[list[int], list[int]]:
    """Return the shapes of the video and audio latents, from the header alone."""
    with _open_validated(path, checkpoint) as file:
        return file.get_slice("video").get_shape(), file.get_slice("audio").get_shape()


@contextmanager
def _open_validated(path: Path, checkpoint: Checkpoint) -> Iterator[Any]:
    """Open the file, and check that its header describes a clip of `checkpoint`."""
    name = get_display_name(path)
    check_input_file(path, limits.MAX_LATENTS_BYTES)
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != METADATA["format"] or sorted(file.keys()) != ["audio", "video"]:
                raise InputError(f"{name} does not hold saved latents; extend an mp4, or a file from --save-latents.")
            if metadata.get("version") != METADATA["version"]:
                raise InputError(f"{name} holds latents of another version; extend its mp4 instead.")
            # MiniMax-H3 has one pair of VAEs, so the digest may be absent. Each trained miniature has its own pair.
            expected = _compute_vae_digest(checkpoint)
            if metadata.get(_VAE_DIGEST_KEY, None if checkpoint.kind == "miniature" else expected) != expected:
                raise InputError(f"{name} holds latents of another model's autoencoders; extend its mp4 instead.")
            video, audio = file.get_slice("video"), file.get_slice("audio")
            is_float32 = {video.get_dtype(), audio.get_dtype()} == {"F32"}
            if not is_float32 or not _are_clip_shapes(video.get_shape(), audio.get_shape(), checkpoint):
                raise InputError(f"{name} holds latents that are not of a clip by this model; extend its mp4 instead.")
            yield file
    except (SafetensorError, OSError) as error:
        raise make_corrupt_file_error(path) from error


def _are_clip_shapes(video_shape: list[int], audio_shape: list[int], checkpoint: Checkpoint) -> bool:
    config = checkpoint.transformer_config
    if len(video_shape) != 5 or video_shape[:2] != [1, config["in_channels"]]:
        return False
    num_frames = geometry.count_clip_frames(video_shape[_TIME_AXIS])
    sides = [side * geometry.PIXELS_PER_LATENT for side in video_shape[3:]]
    return (
        num_frames >= geometry.OVERLAP_FRAMES
        and geometry.count_video_latents(num_frames) == video_shape[_TIME_AXIS]
        and all(0 < side <= limits.MAX_CANVAS_SIDE and side % geometry.GRID == 0 for side in sides)
        and max(sides) <= limits.MAX_ASPECT * min(sides)
        and audio_shape == [2, config["audio_in_channels"], geometry.count_audio_latents(num_frames)]
    )


def _compute_vae_digest(checkpoint: Checkpoint) -> str:
    """Identify the VAEs by their latent statistics, which neither a conversion nor a merged LoRA changes."""
    configs = [checkpoint.configs.get(component, {}) for component in ("vae", "audio_vae")]
    return compute_digest([config.get(name) for config in configs for name in ("latents_mean", "latents_std")])
