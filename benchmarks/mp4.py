"""The mp4 writer's time, size and quality on a real video, against x264's `veryfast` at CRF 17.

python -m benchmarks.mp4 VIDEO
"""

import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import ClassVar

import av
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.decoder_accuracy import compute_psnr
from h3_engine.geometry import count_audio_samples
from h3_engine.media.mp4 import Mp4Writer

_SSIM_WINDOW, _SSIM_STRIDE = 8, 4  # as in x264 and FFmpeg


class BaselineWriter(Mp4Writer):
    _X264_OVERRIDES: ClassVar[dict[str, str]] = {"preset": "veryfast", "crf": "17", "x264-params": "cabac=1"}


def read_yuv_frames(path: Path, width: int, height: int, num_frames: int) -> np.ndarray:
    with av.open(str(path)) as container:
        frames = islice(container.decode(video=0), num_frames)
        return np.stack(
            [frame.reformat(width, height, "yuv420p", interpolation="LANCZOS").to_ndarray() for frame in frames]
        )


def measure_writer(writer_type: type[Mp4Writer], yuv: np.ndarray, path: Path) -> dict[str, float]:
    """Write `yuv` with silence, and compare the decoded frames with it: PSNR over all planes, and SSIM of luma."""
    num_frames, height, width = len(yuv), yuv.shape[1] * 2 // 3, yuv.shape[2]
    started, cpu_started = time.perf_counter(), time.process_time()
    with writer_type(path, width, height, num_frames, {}) as writer:
        writer.add_audio(np.zeros((2, count_audio_samples(num_frames)), np.float32))
        writer.add_frames(yuv)
    result = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - cpu_started}
    psnr, ssim = [], []
    for frames in zip(read_yuv_frames(path, width, height, num_frames), yuv, strict=True):
        actual, expected = (torch.tensor(frame) / 255 for frame in frames)
        psnr.append(compute_psnr(actual, expected))
        ssim.append(_compute_ssim(actual[:height], expected[:height]))
    quality = {"psnr": float(np.mean(psnr)), "min_psnr": min(psnr), "ssim": float(np.mean(ssim))}
    return result | {"megabytes": path.stat().st_size / 1e6} | quality


def _compute_ssim(x: Tensor, y: Tensor) -> float:
    products = torch.stack([x, y, x * x + y * y, x * y])
    mean_x, mean_y, squares, product = F.avg_pool2d(products, _SSIM_WINDOW, _SSIM_STRIDE)
    mean_product, mean_squares = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
    return float((luminance * (2 * (product - mean_product) + 0.03**2) / (squares - mean_squares + 0.03**2)).mean())


if __name__ == "__main__":
    source_frames = read_yuv_frames(Path(sys.argv[1]), 1344, 768, 124)
    with tempfile.TemporaryDirectory() as directory:
        for each in (BaselineWriter, Mp4Writer):
            figures = measure_writer(each, source_frames, Path(directory, f"{each.__name__}.mp4"))
            print(each.__name__, ", ".join(f"{name} {value:.4g}" for name, value in figures.items()))
