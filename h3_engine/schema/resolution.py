"""Resolutions on the 32-pixel grid, for the canvas and for references. A size is (width, height)."""

import itertools
import math
import re

from h3_engine.errors import InputError
from h3_engine.geometry import GRID
from h3_engine.limits import MAX_ASPECT, MAX_CANVAS_SIDE, MIN_OUTPUT_SIDE
from h3_engine.schema.validators import make_value_error

Size = tuple[int, int]

DEFAULT_CANVAS = (960, 544)
MINIATURE_CANVAS = (96, 64)  # the only resolution that the miniature was trained on
TRAINED_CANVAS = (1344, 768)

_ASPECT_HINT = f"choose an aspect ratio from 1:{MAX_ASPECT} to {MAX_ASPECT}:1"


def parse_canvas(text: object, *, crops_to_name: bool = False) -> tuple[Size, list[str]]:
    """Parse an aspect ratio, a name such as 1080p, or text that starts with WIDTHxHEIGHT.

    Return the size, rounded to the grid, and warnings about it. With `crops_to_name`, the caller crops the video to
    a named size, so rounding that needs no warning.
    """
    if aspect_ratio := _parse_aspect_ratio(text):
        if max(aspect_ratio) > MAX_ASPECT * min(aspect_ratio):
            raise make_value_error("canvas", text, _ASPECT_HINT)
        return fit_default_area(aspect_ratio), []
    named_size = parse_named_size(text)
    if not (requested_size := named_size or _parse_dimensions(text)):
        raise make_value_error("canvas", text, "write it as WIDTHxHEIGHT, such as 960x544, or as 16:9 or 720p")
    width, height = requested_size
    if min(width, height) < GRID or max(width, height) > MAX_CANVAS_SIDE:
        raise InputError(f"canvas is {width}x{height}; keep each side from {GRID} to {MAX_CANVAS_SIDE} pixels.")
    size = _round_to_grid(width), _round_to_grid(height)
    if max(size) > MAX_ASPECT * min(size):
        raise InputError(f"canvas is {width}x{height}; {_ASPECT_HINT}.")
    warnings = []
    if size != (width, height) and not (named_size and crops_to_name):
        warnings.append(f"The canvas {width}x{height} became {size[0]}x{size[1]}: sides are multiples of {GRID}.")
    if math.prod(size) > 1.05 * math.prod(TRAINED_CANVAS):
        warnings.append("The canvas is larger than the {}x{} that the model was trained on.".format(*TRAINED_CANVAS))
    return size, warnings


def parse_output_size(text: object) -> Size:
    """Parse a name such as 1080p, or text that starts with WIDTHxHEIGHT."""
    if not (size := parse_named_size(text) or _parse_dimensions(text)):
        raise make_value_error("output_size", text, "write it as WIDTHxHEIGHT, such as 1920x1080, or as 1080p")
    if any(side % 2 or not MIN_OUTPUT_SIDE <= side <= MAX_CANVAS_SIDE for side in size):  # 4:2:0 needs even sides
        raise make_value_error("output_size", text, f"give even sides from {MIN_OUTPUT_SIDE} to {MAX_CANVAS_SIDE}")
    return size


def parse_named_size(text: object) -> Size | None:
    """Parse a short side such as 1080p, with an aspect ratio before or after it. The default ratio is 16:9."""
    match = re.fullmatch(r"\s*(\S+\s+)?(\d{2,3}[02468])[pP](\s+\S+)?\s*", text) if isinstance(text, str) else None
    if not match or not (ratio := _parse_aspect_ratio((match[1] or "") + (match[3] or "") or "16:9")):
        return None
    width, height = (2 * round(int(match[2]) * side / min(ratio) / 2) for side in ratio)
    return width, height


def _parse_dimensions(text: object) -> Size | None:
    match = re.match(r"\s*(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})(?!\d|\.\d)", text) if isinstance(text, str) else None
    return (int(match[1]), int(match[2])) if match else None


def _parse_aspect_ratio(text: object) -> tuple[float, float] | None:
    number = r"([1-9]\d{0,3}(?:\.\d{1,3})?)"
    match = re.fullmatch(rf"\s*{number}\s*:\s*{number}\s*", text) if isinstance(text, str) else None
    return (float(match[1]), float(match[2])) if match else None


def get_default_canvas(keyframe_size: Size | None, checkpoint_kind: str) -> Size:
    """Return the keyframe's aspect ratio, or 16:9, at the default area. The miniature has a fixed canvas."""
    if checkpoint_kind == "miniature":
        return MINIATURE_CANVAS
    return DEFAULT_CANVAS if keyframe_size is None else fit_default_area(keyframe_size)


def fit_default_area(sides: tuple[float, float]) -> Size:
    """Return the grid size that has about the aspect ratio of `sides`, and the area of DEFAULT_CANVAS."""
    aspect_ratio = min(max(sides) / min(sides), MAX_ASPECT)
    short_side = _round_to_grid(math.sqrt(math.prod(DEFAULT_CANVAS) / aspect_ratio))
    long_side = min(_round_to_grid(math.sqrt(math.prod(DEFAULT_CANVAS) * aspect_ratio)), MAX_ASPECT * short_side)
    return (long_side, short_side) if sides[0] >= sides[1] else (short_side, long_side)


def get_video_canvas(video_size: Size, checkpoint_kind: str) -> Size:
    """Return `video_size` if the model can generate it, so that the kept frames are not resized; else the default."""
    is_on_grid = not any(side % GRID for side in video_size)
    is_in_range = max(video_size) <= MAX_ASPECT * min(video_size) and math.prod(video_size) <= math.prod(TRAINED_CANVAS)
    return video_size if is_on_grid and is_in_range else get_default_canvas(video_size, checkpoint_kind)


def get_upscale_sizes(video_size: Size) -> tuple[Size, Size]:
    """Return the canvas on which a video to upscale is encoded, and half of the default `output_size`.

    The latter is `video_size` if the canvas only rounds it to the grid, and else the video's size within the canvas.
    """
    canvas = _round_to_grid(video_size[0]), _round_to_grid(video_size[1])
    if max(canvas) > MAX_ASPECT * min(canvas) or not min(canvas):
        canvas = fit_default_area(video_size)
    elif math.prod(canvas) > math.prod(TRAINED_CANVAS):
        canvas = shrink_to_area(video_size, math.prod(TRAINED_CANVAS))
    else:
        return canvas, video_size
    return canvas, _scale_to_fit(video_size, canvas)


def get_margins(video_size: Size, canvas: Size, output_size: Size) -> Size:
    """Return the columns and rows of padding at each edge of a video on `canvas`.

    The video is scaled to cover the region that remains when `canvas` is cropped to the aspect ratio of `output_size`.
    """
    kept_width, kept_height = _scale_to_fit(output_size, canvas)
    scale = max(kept_width / video_size[0], kept_height / video_size[1])
    x, y = (max(0, outer - round(inner * scale)) // 2 for outer, inner in zip(canvas, video_size, strict=True))
    return x, y


def _scale_to_fit(size: Size, bounds: Size) -> Size:
    scale = min(bounds[0] / size[0], bounds[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def shrink_to_area(source_size: Size, max_area: int) -> Size:
    """Return the grid size within `source_size` and `max_area` that best preserves aspect ratio and detail."""
    scale = min(1.0, math.sqrt(max_area / math.prod(source_size)))

    def get_candidate_sides(side: int) -> range:
        max_cells = min(math.ceil(side * scale / GRID), side // GRID)
        return range(max(1, max_cells - 2) * GRID, max_cells * GRID + 1, GRID)

    candidates = [(w, h) for w, h in itertools.product(*map(get_candidate_sides, source_size)) if w * h <= max_area]
    # The exponent makes cropping a fraction of the image cost more than losing the same fraction of its pixels.
    return max(candidates, key=lambda size: get_kept_fraction(source_size, size) ** 4 * math.prod(size))


def get_full_reference_size(source_size: Size, kind: str) -> Size:
    """Return the size that diffusers resizes a reference to, which may be larger than `source_size`."""
    if kind == "image":
        scale = 2048 / min(source_size)
    else:
        area_scale = math.sqrt(math.prod(TRAINED_CANVAS) / math.prod(source_size))
        scale = min(min(TRAINED_CANVAS) / min(source_size), area_scale)
    return round(source_size[0] * scale / GRID) * GRID, round(source_size[1] * scale / GRID) * GRID


def get_kept_fraction(source_size: Size, target_size: Size) -> float:
    """Return the fraction of an image that remains when it is cropped to the aspect ratio of `target_size`."""
    ratio = (source_size[0] * target_size[1]) / (source_size[1] * target_size[0])
    return min(ratio, 1 / ratio)


def get_crop_warnings(name: str, source_size: Size, target_size: Size) -> list[str]:
    cropped_fraction = 1 - get_kept_fraction(source_size, target_size)
    if cropped_fraction < 0.1:
        return []
    width, height = target_size
    edges = "left and right" if source_size[0] * height > source_size[1] * width else "top and bottom"
    return [f"{name} is cropped to fit {width}x{height}, which cuts {cropped_fraction:.0%} of it from the {edges}."]


def _round_to_grid(side: float) -> int:
    return int(side / GRID + 0.5) * GRID
