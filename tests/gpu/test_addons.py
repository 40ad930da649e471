"""The add-ons on the GPU's kernels and dtypes, against float32 on the CPU."""

import pytest
import torch

from h3_engine.kernels.backend import select_backend
from h3_engine.model.window_decoder import VideoStates
from h3_engine.settings import Precision
from h3_engine.vae.addon_decoders import make_video_decoder, upscale_latents
from h3_engine.weights.configs import apply_defaults, get_test_configs
from tests.support.addons import load_addon_file, write_addon_file
from tests.support.measures import compute_relative_error


@pytest.mark.parametrize("name", ["light_decoder", "pixel_head", "tiny_decoder", "upscaler"])
@torch.no_grad()
def test_int8_is_close_to_the_cpu(tmp_path, name):
    configs = {component: apply_defaults(component, config) for component, config in get_test_configs().items()}
    configs["vae"] |= {"decoder_num_attention_heads": 4, "decoder_attention_head_dim": 64}  # sizes that have kernels
    path, generator = write_addon_file(tmp_path, name, configs), torch.Generator().manual_seed(0)
    shape = (7, 2, 4) if name == "tiny_decoder" else (7, 10, 18)
    latents, table = torch.randn(1, 24, *shape, generator=generator), torch.randn(1025, 8, generator=generator)
    hidden = torch.randn(7 * 5 * 9, configs["transformer"]["hidden_size"], generator=generator)

    def run_addon(device, precision):
        extra_tensors = {"time_table": table} if name == "pixel_head" else {}
        module = load_addon_file(path, name, configs, precision, select_backend(device), **extra_tensors).to(device)
        if name == "upscaler":
            return upscale_latents(module, latents.to(device)).cpu()
        states = VideoStates(hidden.to(device), torch.full((1,), 0.25, device=device))
        return torch.cat(list(make_video_decoder(module).iter_frames(latents.to(device), states)), dim=1).cpu()

    assert compute_relative_error(run_addon("cuda", Precision.INT8), run_addon("cpu", Precision.FP32)) < 0.03
