"""Decodes image files to upright 8-bit sRGB."""

import io
import math
import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.tone_map import convert_to_bt709, needs_tone_mapping
from h3_engine.utils.paths import check_input_file, get_display_name, make_corrupt_file_error

# Pillow supports many more formats, and for some (EPS) it would start another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF")
_PHOTO_FORMATS = ("JPEG", "MPO", "HEIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# Pillow refuses twice this many pixels, 179 million by default, and has no setting for a single call.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, limits.MAX_PHOTO_PIXELS // 2)

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def probe_image(path: Path) -> MediaInfo | None:
    """Read the header of an image file. Return None if the file is not an image."""
    try:
        with _open_image(path) as image:
            check_input_file(path, limits.MAX_IMAGE_BYTES)
            if _is_camera_raw(image):
                raise InputError(f"{get_display_name(path)} is a camera's raw file; export it as a JPEG, PNG or TIFF.")
            width, height = image.size
            max_pixels = limits.MAX_PHOTO_PIXELS if image.format in _PHOTO_FORMATS else limits.MAX_IMAGE_PIXELS
            if width * height > max_pixels:
                raise _make_pixel_limit_error(path)
            size = (height, width) if _read_exif_orientation(image) >= 5 else (width, height)
            # The extra frames of a camera's JPEG are previews and depth maps.
            return MediaInfo(path, "image", size, image.format != "MPO" and getattr(image, "is_animated", False))
    except UnidentifiedImageError:
        return None


def read_image(info: MediaInfo, size: tuple[int, int], crop: bool = True, background: str = "white") -> np.ndarray:
    """Return uint8 RGB (height, width, 3) of `size`: center-cropped to its aspect ratio if `crop`, else stretched."""
    with _open_image(info.path) as file:
        orientation = _read_exif_orientation(file)
        # A JPEG can be decoded at a fraction of its size. Twice the size needed leaves the result as sharp.
        scale = 2 * max(size[0] / info.size[0], size[1] / info.size[1])
        file.draft(None, (math.ceil(file.width * scale), math.ceil(file.height * scale)))
        file.load()
        image = _convert_to_srgb(file, background)
        if orientation in _EXIF_TRANSPOSES:
            image = image.transpose(_EXIF_TRANSPOSES[orientation])
        box = _get_center_crop_box(image.size, size) if crop else None
        pixels = np.array(image.resize(size, Image.Resampling.LANCZOS, box))
        color_codes = _read_color_codes(file)
    return (
        convert_to_bt709(pixels * np.uint16(257), *color_codes)
        if color_codes and needs_tone_mapping(*color_codes)
        else pixels
    )


def composite_alpha(image: Image.Image, alpha: Image.Image, background: str = "white") -> Image.Image:
    result = Image.new("RGB", image.size, background)
    result.paste(image, mask=alpha)
    return result


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    formats = _get_allowed_formats(path)
    try:
        # `probe_image` enforces our own pixel limits.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=formats)
        with image:
            yield image
    except Image.DecompressionBombError:
        raise _make_pixel_limit_error(path) from None
    except (InputError, UnidentifiedImageError, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins report damage with a dozen kinds of exception
        raise make_corrupt_file_error(path) from error


def _get_allowed_formats(path: Path) -> tuple[str, ...]:
    """The HEIC plugin changes Pillow for the whole process, so it is loaded only for a file that needs it."""
    with path.open("rb") as file:
        if not file.read(12).endswith(_HEIF_BRANDS):
            return FORMATS
    import pillow_heif

    pillow_heif.register_heif_opener()
    return (*FORMATS, "HEIF")


def _is_camera_raw(image: ImageFile.ImageFile) -> bool:
    """DNG, NEF and ARW are TIFFs whose first image, the one that Pillow reads, is marked as a preview."""
    return image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType) == 1


def _make_pixel_limit_error(path: Path) -> InputError:
    return InputError(
        f"{get_display_name(path)} has more than the limit of {limits.MAX_IMAGE_PIXELS // 10**6} megapixels "
        f"({limits.MAX_PHOTO_PIXELS // 10**6} for a JPEG or HEIC); scale it down."
    )


def _read_exif_orientation(image: ImageFile.ImageFile) -> int:
    """Return the EXIF orientation still to be applied. A corrupt tag counts as upright, as it does in viewers."""
    if image.format == "TIFF":  # Pillow rotates TIFFs itself, and reports the rotated size
        return 1
    if image.format == "PNG" and (exif := _read_png_chunk(image, b"eXIf")):
        image.info["exif"] = exif
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return orientation if orientation in _EXIF_TRANSPOSES else 1


def _read_color_codes(image: ImageFile.ImageFile) -> tuple[int, int] | None:
    """Return the H.273 codes (transfer, primaries) of an image that has those and no ICC profile."""
    if image.info.get("icc_profile"):
        return None
    if nclx := image.info.get("nclx_profile"):  # HEIC
        return nclx["transfer_characteristics"], nclx["color_primaries"]
    if image.format == "PNG" and len(chunk := _read_png_chunk(image, b"cICP") or b"") == 4:
        return chunk[1], chunk[0]
    if image.format == "AVIF":  # Pillow does not expose the colr box; a second one belongs to a gain map
        with Path(os.fsdecode(image.filename)).open("rb") as file:
            if box := re.search(rb"colrnclx\0(.)\0(.)", file.read(2**16), re.DOTALL):
                return ord(box[2]), ord(box[1])
    return None


def _read_png_chunk(image: ImageFile.ImageFile, chunk_type: bytes) -> bytes | None:
    """Seek to a chunk. It may follow the pixel data, all of which Pillow would decode to reach it."""
    with Path(os.fsdecode(image.filename)).open("rb") as file:
        file.seek(8)
        while len(header := file.read(8)) == 8:
            length, current_type = struct.unpack(">I4s", header)
            if current_type == chunk_type:
                return file.read(min(length, 2**20))
            if current_type == b"IEND" or not current_type.isalpha():
                break
            file.seek(length + 4, os.SEEK_CUR)
    return None


def _convert_to_srgb(image: Image.Image, background: str) -> Image.Image:
    profile = image.info.get("icc_profile")
    alpha = None
    if image.mode.startswith(("I", "F")):
        image, alpha = _convert_high_depth_gray(image)
    elif image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile:
        # Viewers, too, ignore a profile that is damaged or made for another color model.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else composite_alpha(image, alpha, background)


def _convert_high_depth_gray(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Return 16-bit or float grayscale as 8 bits, and its alpha. Pillow's conversion would clip, not scale."""
    values = np.asarray(image)
    transparent_value = image.info.get("transparency")
    alpha = None if transparent_value is None else Image.fromarray(values != transparent_value)
    gray = values * np.float32(255 if image.mode == "F" else 255 / 65535)
    np.nan_to_num(gray, copy=False).clip(0, 255, out=gray).round(out=gray)
    return Image.fromarray(gray.astype(np.uint8)), alpha


def _get_center_crop_box(image_size: tuple[int, int], size: tuple[int, int]) -> tuple[float, float, float, float]:
    width = min(image_size[0], image_size[1] * size[0] / size[1])
    height = min(image_size[1], image_size[0] * size[1] / size[0])
    # Whole pixels, so that a plain crop stays sharp.
    left, top = (image_size[0] - width) // 2, (image_size[1] - height) // 2
    return left, top, left + width, top + height
