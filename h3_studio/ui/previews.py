"""Small images of uploaded files and of a running job, as data URLs."""

import base64
import io
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from h3_engine.errors import InputError
from h3_engine.media.image import read_image
from h3_engine.media.mask import MASK_THRESHOLD, read_mask
from h3_engine.media.probe import probe_media
from h3_engine.media.video import read_frames
from h3_engine.utils.paths import get_display_name

THUMBNAIL_SIDE = 192
MAX_PREVIEW_SIDE = 640


def describe_file(path: Path) -> dict[str, Any]:
    """Return the form value of a stored file. It has no `kind` unless it is a valid image, video or audio file."""
    value: dict[str, Any] = {"name": get_display_name(path), "path": str(path)}
    with suppress(InputError):  # the estimate shows the error
        info = probe_media(path)
        value |= {"kind": info.kind, "duration": info.duration}
    return value


@lru_cache(maxsize=256)  # an upload's path contains a hash of its content
def encode_preview(
    path: Path, crop_size: tuple[int, int] | None, seconds: float, max_side: int, is_mask: bool = False
) -> str | None:
    """Return an image, or a video's frame at `seconds`, cropped to the aspect ratio of `crop_size` if there is one.

    With `is_mask`, an image is white where it selects the video, and black elsewhere.
    """
    info = probe_media(path)
    if info.kind == "audio":
        return None
    full_size = crop_size or info.size
    crop = crop_size is not None
    width, height = (max(2, round(side * max_side / max(full_size))) for side in full_size)
    if info.kind == "image" and is_mask:
        return _encode_webp(Image.fromarray(read_mask(info, (width, height)).max(axis=2) > MASK_THRESHOLD))
    if info.kind == "image":
        return _encode_webp(Image.fromarray(read_image(info, (width, height), crop=crop)))
    frames, _ = read_frames(info, seconds if seconds < (info.duration or 0) else 0, 1, (width, height), crop=crop)
    return _encode_webp(Image.fromarray(frames[0])) if len(frames) else None


def encode_animation(frames: np.ndarray, seconds: float) -> str:
    """Return a WebP that plays `frames`, uint8 RGB (frames, height, width, 3), in `seconds` and then repeats."""
    first_image, *later_images = map(Image.fromarray, frames)
    frame_milliseconds = round(1000 * seconds / len(frames))
    return _encode_webp(first_image, save_all=True, append_images=later_images, duration=frame_milliseconds, method=0)


def _encode_webp(image: Image.Image, **options: Any) -> str:
    image.save(buffer := io.BytesIO(), "WEBP", **options)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
