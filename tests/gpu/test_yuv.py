import torch

from h3_engine.media.yuv import rgb_to_yuv420


def test_yuv_conversion_on_gpu_matches_cpu():
    rgb = torch.rand(3, 5, 64, 96, generator=torch.Generator().manual_seed(0)).half()
    assert (rgb_to_yuv420(rgb.cuda()).cpu().int() - rgb_to_yuv420(rgb).int()).abs().max() <= 1
