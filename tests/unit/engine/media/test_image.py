import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from h3_engine.errors import InputError
from h3_engine.media.image import read_image
from h3_engine.media.probe import probe_media
from tests.support.media_files import CORNER_COLORS, make_quadrant_image, read_corners, run_ffmpeg, write_image

pillow_heif.register_heif_opener()


def load_pixels(path):
    info = probe_media(path)
    return read_image(info, info.size)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


# Which of the stored quadrants is displayed at the top left, top right, bottom left and bottom right.
DISPLAYED_QUADRANTS = {1: "0123", 2: "1032", 3: "3210", 4: "2301", 5: "0213", 6: "2031", 7: "3120", 8: "1302"}


@pytest.mark.parametrize("orientation", DISPLAYED_QUADRANTS)
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_exif_orientation_is_applied_once(tmp_path, file_format, orientation):
    path = write_image(tmp_path / "upload.bin", format=file_format, exif=make_exif(orientation))
    assert probe_media(path).size == ((64, 128) if orientation >= 5 else (128, 64))
    assert (
        np.abs(read_corners(load_pixels(path)) - CORNER_COLORS[list(map(int, DISPLAYED_QUADRANTS[orientation]))]).max()
        <= 6
    )


def test_png_exif_chunk_after_pixel_data_is_read(tmp_path):
    path = write_image(tmp_path / "a.png")
    chunk, content = b"eXIf" + make_exif(6)[6:], path.read_bytes()
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content[:-12] + framed + content[-12:])
    assert np.array_equal(load_pixels(path), ImageOps.exif_transpose(Image.open(path)))
    assert probe_media(path).size == (64, 128)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [make_exif(0), make_exif(9), b"Exif\0\0nonsense", make_exif(6)[:12]])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_corrupt_metadata_is_ignored(tmp_path, suffix, exif):
    path = write_image(tmp_path / f"a.{suffix}", exif=exif, icc_profile=b"nonsense")
    assert np.abs(read_corners(load_pixels(path)) - CORNER_COLORS).max() <= 3


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("P", "GIF"), ("P", "PNG"), ("RGB", "BMP"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF")],
)
def test_color_modes_convert_to_rgb(tmp_path, mode, file_format):
    Image.fromarray(make_quadrant_image()).convert(mode, palette=Image.Palette.ADAPTIVE).save(
        tmp_path / "a.mp4", file_format
    )
    assert np.abs(read_corners(load_pixels(tmp_path / "a.mp4")) - CORNER_COLORS).max() <= 8


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [("u1", 255, "png"), ("<u2", 65535, "png"), (">u2", 65535, "tiff"), ("<i4", 65535, "tiff"), ("<f4", 1, "tiff")],
)
def test_grayscale_depths_scale_to_8_bits(tmp_path, dtype, white, suffix):
    ramp = np.tile(np.arange(256), (32, 1))
    Image.fromarray((ramp * white / 255).astype(dtype)).save(tmp_path / f"ramp.{suffix}")
    assert np.array_equal(load_pixels(tmp_path / f"ramp.{suffix}"), np.dstack([ramp] * 3))


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "webp"), ("RGBA", "tiff")])
def test_alpha_is_composited_on_white(tmp_path, mode, suffix):
    pixels = np.zeros((64, 64, 4), np.uint8)
    pixels[..., 3] = np.array([[0, 128], [255, 64]]).repeat(32, 0).repeat(32, 1)
    Image.fromarray(pixels).convert(mode).save(tmp_path / f"a.{suffix}", lossless=True)
    assert read_corners(load_pixels(tmp_path / f"a.{suffix}")).tolist() == [[gray] * 3 for gray in (255, 127, 0, 191)]


@pytest.mark.parametrize(
    ("mode", "suffix", "transparent_value"),
    [("P", "gif", 0), ("P", "png", 0), ("L", "png", 0), ("I;16", "png", 0), ("RGB", "png", (0, 0, 0))],
)
def test_transparent_color_is_composited_on_white(tmp_path, mode, suffix, transparent_value):
    gray = np.array([[0, 1], [1, 1]], np.uint8).repeat(32, 0).repeat(32, 1)
    Image.fromarray(gray).convert(mode).save(tmp_path / f"a.{suffix}", transparency=transparent_value)
    top_left, *others = read_corners(load_pixels(tmp_path / f"a.{suffix}"))
    assert top_left.min() == 255
    assert np.max(others) <= 1


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("RGBA", "png"), ("P", "png"), ("RGB", "heic")])
def test_icc_profile_converts_to_srgb(tmp_path, mode, suffix):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_is_blue = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    image = Image.fromarray(make_quadrant_image()).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(tmp_path / f"a.{suffix}", icc_profile=red_is_blue)
    assert np.abs(read_corners(load_pixels(tmp_path / f"a.{suffix}")) - CORNER_COLORS[:, ::-1]).max() <= 4


def test_heic_nclx_display_p3_converts_to_srgb(tmp_path):
    orange_in_p3 = Image.new("RGB", (64, 64), (239, 135, 51))  # sRGB's (255, 128, 0)
    orange_in_p3.save(tmp_path / "a.heic", quality=-1, chroma=444, color_primaries=12, transfer_characteristics=13)
    assert np.abs(read_corners(load_pixels(tmp_path / "a.heic")) - (255, 128, 0)).max() <= 8


def test_keyframe_is_cropped_without_stretching(tmp_path):
    rows, columns = np.indices((300, 900))
    disc = (rows - 149.5) ** 2 + (columns - 449.5) ** 2 < 60**2
    Image.fromarray(disc).save(tmp_path / "disc.png")
    displayed = read_image(probe_media(tmp_path / "disc.png"), (96, 160))[..., 0] > 127
    assert displayed.shape == (160, 96)
    assert displayed.any(0).sum() == displayed.any(1).sum() == 64
    assert np.array_equal(displayed, displayed[::-1, ::-1])


def test_crop_without_scaling_keeps_pixels(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (64, 101, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    assert np.array_equal(read_image(probe_media(tmp_path / "a.png"), (64, 64)), noise[:, 18:82])


def test_jpeg_draft_decoding_keeps_detail(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(noise).resize((2000, 1500)).save(tmp_path / "a.jpg", exif=make_exif(6), quality=95)
    expected = ImageOps.fit(
        ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")), (96, 128), Image.Resampling.LANCZOS
    )
    assert np.abs(read_image(probe_media(tmp_path / "a.jpg"), (96, 128)).astype(int) - expected).mean() < 1.5


def test_avif_and_png_cicp_display_p3_convert_to_srgb(tmp_path):
    orange_in_p3 = Image.new("RGB", (64, 64), (239, 135, 51))
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([12, 13, 0, 1]))
    orange_in_p3.save(tmp_path / "a.png", pnginfo=chunks)
    tags = "-color_primaries smpte432 -color_trc iec61966-2-1 -colorspace smpte170m -color_range pc"
    run_ffmpeg("-i", tmp_path / "a.png", "-vf scale=out_range=pc -pix_fmt yuv444p -crf 0", tags, tmp_path / "a.avif")
    for name in ("a.png", "a.avif"):
        assert np.abs(read_corners(load_pixels(tmp_path / name)) - (255, 128, 0)).max() <= 12


def test_camera_raw_file_is_rejected(tmp_path):
    write_image(tmp_path / "a.dng", format="TIFF", tiffinfo={254: 1})
    with pytest.raises(InputError, match=r"a\.dng is a camera's raw file"):
        probe_media(tmp_path / "a.dng")
