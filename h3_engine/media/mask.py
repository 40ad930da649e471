"""Reads a mask as image editors save one: white on black, paint on a transparent layer, or an image with a hole."""

import numpy as np

from h3_engine.errors import InputError
from h3_engine.media.image import read_image
from h3_engine.media.media_info import MediaInfo

MASK_THRESHOLD = 127  # a mask pixel selects its position if any channel is above this
_TOLERANCE = 8  # 8-bit levels by which resampling may change a flat color or an opaque pixel's alpha


def read_mask(info: MediaInfo, size: tuple[int, int]) -> np.ndarray:
    """Return uint8 RGB (height, width, 3) that is bright where the video is regenerated."""
    on_white, on_black = (read_image(info, size, background=color) for color in ("white", "black"))
    transparency = (on_white.astype(np.int16) - on_black).min(axis=2)  # 255 - alpha
    is_transparent = transparency > MASK_THRESHOLD
    opaque_colors = on_black[transparency <= _TOLERANCE]
    if not is_transparent.any() or not len(opaque_colors):
        return on_black
    if _is_erased_image(opaque_colors, is_transparent.mean()):
        return np.repeat(is_transparent[..., None], 3, axis=2) * np.uint8(255)
    if (opaque_colors.max(axis=1) <= MASK_THRESHOLD).any():
        raise InputError(
            f"{info.name} has both dark and transparent parts, so its region is ambiguous; "
            "save it as white on black, white where the video is regenerated."
        )
    return on_black


def _is_erased_image(opaque_colors: np.ndarray, transparent_fraction: float) -> bool:
    """Tell an image with an erased region from paint, by the (pixels, 3) colors of its opaque part."""
    is_brush_color = (np.minimum(opaque_colors, 255 - opaque_colors) <= _TOLERANCE).all(axis=1)  # black, white, red...
    if is_brush_color.mean() > 0.9:
        return False
    is_flat = (np.abs(opaque_colors - np.median(opaque_colors, axis=0)).max(axis=1) <= _TOLERANCE).mean() > 0.9
    return not is_flat or transparent_fraction < 0.5  # paint of another flat color covers the smaller part
