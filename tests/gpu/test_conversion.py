"""Conversion on the GPU, and a pruned transformer with LoRAs there."""

from dataclasses import replace

import h3_core
from h3_core import Lora
from tests.support.checkpoints import make_settings
from tests.support.generation import CLIP_REQUEST, compute_latents_error, generate_latents
from tests.support.lora_files import sample_pairs, write_plain_lora
from tests.support.single_files import get_native_tensors, write_single_file


def test_pruned_file_converted_on_gpu_matches_cpu(model, tmp_path):
    path = tmp_path / "minimax_h3_fl2va_pruned_bf16.safetensors"
    write_single_file(path, get_native_tensors("transformer", is_pruned=True))
    settings, lines = make_settings(tmp_path / "cache", device="cuda", transformer_file=path), []
    on_gpu = h3_core.load(settings, compiled=False, progress=lines.append)
    assert "on the GPU" in lines[0]

    lora = Lora(write_plain_lora(tmp_path / "style.safetensors", sample_pairs()), 0.8, audio_scale=0.2)
    request = replace(CLIP_REQUEST, loras=(lora,))
    assert compute_latents_error(generate_latents(on_gpu, request), generate_latents(model, request)) < 0.01
