"""Writes images, arrays, bytes and open files losslessly to temporary files, so that all inputs are read one way.

An invalid value raises a ValueError whose text continues the name of its field.
"""

import numbers
import os
import shutil
import tempfile
import wave
import weakref
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from h3_engine import limits
from h3_engine.geometry import FPS, SAMPLE_RATE

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_IMAGE_CHANNEL_COUNTS = (1, 3, 4)
_COPY_BYTES = 2**22
_RANGE_TOLERANCE = 0.01  # resampling overshoots slightly


class TemporaryPath(Path):
    """The path of a file that is deleted with this object. A validated request, and so its plan, keeps it alive."""

    def with_segments(self, *segments: Any) -> Any:
        return Path(*segments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (str(self),)

    def __deepcopy__(self, memo: object) -> "TemporaryPath":
        return self


def is_in_memory_input(value: object) -> bool:
    if isinstance(value, bytes | bytearray | memoryview | Image.Image) or hasattr(value, "read"):
        return True
    return _is_array(value) or _is_image_list(value) or _parse_audio_pair(value) is not None


def write_temporary_file(value: Any, name: str) -> TemporaryPath:
    """Write a value that `is_in_memory_input` accepts. `name` is the file's name, which error messages show."""
    directory = tempfile.mkdtemp(prefix="h3-input-")
    path = TemporaryPath(directory, name)
    cleanup = weakref.finalize(path, _remove_directory, directory, os.getpid())
    try:
        with path.open("wb") as file:
            _write_value(value, file)
    except OSError as error:
        cleanup()
        raise ValueError(f"cannot be copied to a temporary file ({error.strerror or error})") from None
    return path


def _remove_directory(directory: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not in a forked worker
        shutil.rmtree(directory, ignore_errors=True)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _is_image_list(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(x, Image.Image) for x in value)


def _parse_audio_pair(value: object) -> tuple[Any, int] | None:
    """Return (samples, sample rate) of a pair in either order: torchaudio and Gradio differ."""
    if isinstance(value, tuple) and len(value) == 2:
        for samples, sample_rate in (value, value[::-1]):
            if _is_array(samples) and isinstance(sample_rate, numbers.Integral):
                return samples, int(sample_rate)
    return None


def _write_value(value: Any, file: BinaryIO) -> None:
    if isinstance(value, bytes | bytearray | memoryview):
        file.write(value)
    elif isinstance(value, Image.Image):
        _write_image(value, file)
    elif hasattr(value, "read"):
        _copy_file(value, file)
    elif _is_image_list(value):
        if len({image.size for image in value}) > 1:
            raise ValueError("has frames of different sizes; resize them to one")
        _write_video(np.stack([image.convert("RGB") for image in value]), file)
    elif pair := _parse_audio_pair(value):
        _write_audio(_convert_to_numpy(pair[0]), pair[1], file)
    else:
        _write_array(_convert_to_numpy(value), file)


def _copy_file(source: Any, file: BinaryIO) -> None:
    """Copy from the start of a seekable `source` and restore its position, so that a request can be reused."""
    if getattr(source, "closed", False) or not isinstance(source.read(0), bytes):
        raise ValueError('is a file that is closed or in text mode; open it with "rb"')
    position = source.tell() if getattr(source, "seekable", lambda: False)() else None
    if position is not None:
        source.seek(0)
    while file.tell() <= limits.MAX_FILE_BYTES and (chunk := source.read(_COPY_BYTES)):  # planning refuses more
        file.write(chunk)
    if position is not None:
        source.seek(position)


def _convert_to_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor; numpy has no bfloat16
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    array = np.asarray(value)
    if not array.size or array.dtype.kind not in "buif":
        raise ValueError(f"is an array of {array.dtype} with the shape {array.shape}; give pixels or audio samples")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("is an array with values that are not finite")
    return array


def _write_array(array: np.ndarray, file: BinaryIO) -> None:
    if array.ndim == 1 or (array.ndim == 2 and min(array.shape) <= 2):
        return _write_audio(array, SAMPLE_RATE, file)
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim >= 3 and pixels.shape[-1] not in _IMAGE_CHANNEL_COUNTS:
        pixels = np.moveaxis(pixels, -3, -1)  # channels first, as in torch
    if pixels.ndim == 4 and len(pixels) == 1:  # a batch of one image
        pixels = pixels[0]
    if pixels.ndim == 3 and pixels.shape[2] in _IMAGE_CHANNEL_COUNTS:
        return _write_image(Image.fromarray(_convert_pixels(pixels[..., 0] if pixels.shape[2] == 1 else pixels)), file)
    if pixels.ndim == 4 and pixels.shape[3] == 3:
        return _write_video(pixels, file)
    raise ValueError(
        f"is an array with the shape {array.shape}; give (height, width, 3) for an image, "
        "(frames, height, width, 3) for a video, or (2, samples) for audio"
    )


def _convert_pixels(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "bf":
        raise ValueError(f"has pixels of {pixels.dtype}; give uint8, or floats from 0 to 1")
    if pixels.min() < -_RANGE_TOLERANCE or pixels.max() > 1 + _RANGE_TOLERANCE:
        raise ValueError(f"has pixels from {pixels.min():g} to {pixels.max():g}; give uint8, or floats from 0 to 1")
    return (pixels.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)


def _write_image(image: Image.Image, file: BinaryIO) -> None:
    """Keep the orientation and the color profile, so that the image reads as the file that it was opened from."""
    if getattr(image, "is_animated", False) and image.format != "MPO":  # an MPO's further frames are previews
        raise ValueError("is an image with several frames; give its path or bytes, or `image.copy()` for one frame")
    exif = image.getexif()
    if image.mode == "CMYK":
        image.save(file, "TIFF", exif=exif, icc_profile=image.info.get("icc_profile"))
        return
    if image.mode in ("I", "F"):
        image = Image.fromarray(_convert_pixels(np.asarray(image)))
    (image if image.mode in _PNG_MODES else image.convert("RGBA")).save(file, "PNG", exif=exif, compress_level=1)


def _write_video(frames: np.ndarray, file: BinaryIO) -> None:
    import av

    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", FPS)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "bgr0"
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(_convert_pixels(pixels)), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _write_audio(samples: np.ndarray, sample_rate: int, file: BinaryIO) -> None:
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > 2):
        raise ValueError(f"has audio with the shape {samples.shape}; give (samples,), (2, samples) or (samples, 2)")
    if not limits.MIN_SAMPLE_RATE <= sample_rate <= limits.MAX_SAMPLE_RATE:
        raise ValueError(f"has the sample rate {sample_rate:,}; give one in Hz, such as 48,000")
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -np.iinfo(samples.dtype).min
    if samples.dtype.kind != "f" or np.abs(samples).max() > 2:  # a decoded lossy file peaks a little over 1
        raise ValueError(f"has audio samples of {samples.dtype} up to {np.abs(samples).max():g}; give floats within 1")
    channels = np.atleast_2d(samples).astype(np.float64)
    interleaved = channels.T if len(channels) <= 2 else channels
    with wave.open(file, "wb") as writer:
        writer.setparams((interleaved.shape[1], 4, sample_rate, len(interleaved), "NONE", ""))
        writer.writeframes((interleaved * 2**31).round().clip(-(2**31), 2**31 - 1).astype(np.int32).tobytes())
