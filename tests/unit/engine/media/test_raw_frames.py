import numpy as np
import pytest
import torch

from h3_engine.media.raw_frames import LosslessEncoder, convert_to_image, iter_lossless_frames, resize_frames
from h3_engine.media.yuv import rgb_to_yuv420
from tests.support.media_files import CORNER_COLORS, make_quadrant_image, read_corners


def convert_to_yuv(image):
    return rgb_to_yuv420(torch.from_numpy(image[None]).permute(3, 0, 1, 2) / 255).numpy()


def test_lossless_round_trip_is_exact():
    yuv = np.random.default_rng(0).integers(0, 256, (20, 48, 64), np.uint8)
    encoder = LosslessEncoder((64, 32))
    for batch in np.array_split(yuv, 3):
        encoder.add_frames(batch)
    np.testing.assert_array_equal(list(iter_lossless_frames(encoder.flush_packets())), yuv)


@pytest.mark.parametrize("size", [(192, 108), (54, 96), (854, 480), (18, 18)])
def test_resized_frame_is_centered_and_keeps_colors(size):
    (planes,) = resize_frames(convert_to_yuv(make_quadrant_image(128, 64)), size)
    image = convert_to_image(planes)
    assert image.size == size
    np.testing.assert_allclose(read_corners(np.asarray(image)), CORNER_COLORS, atol=6)


def test_frame_that_covers_size_is_only_cropped():
    yuv = np.random.default_rng(0).integers(0, 256, (1, 96, 128), np.uint8)
    np.testing.assert_array_equal(resize_frames(yuv, (128, 56))[0, :56], yuv[0, 4:60])
