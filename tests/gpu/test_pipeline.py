"""Clip features, LoRAs, the causal sampler and the stream decoder on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import h3_aoti
import h3_core
from benchmarks.synthetic_media import write_noise_audio, write_noise_video
from benchmarks.synthetic_weights import random_part
from h3_core import Lora
from h3_engine import geometry
from h3_engine.compilation.stack_specs import make_stack_specs
from h3_engine.kernels.backend import select_backend
from h3_engine.model.block import DIFFUSERS_LINEARS
from h3_engine.model.registry import copy_with_backend, create_empty_component
from h3_engine.model.transformer import LoraState
from h3_engine.sampling.causal_sampler import CausalSampler
from h3_engine.sampling.chunks import split_into_chunks
from h3_engine.sampling.cuda_graphs import CudaGraphCache
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.settings import Precision
from h3_engine.vae.decoder import FullDecoder, decode_audio
from h3_engine.vae.stream_decoder import StreamDecoder
from h3_engine.weights.configs import get_released_configs
from tests.support.causal_reference import make_text_embedding
from tests.support.checkpoints import make_settings
from tests.support.features import BASE_REQUEST
from tests.support.generation import compute_latents_error, generate_latents, have_equal_latents, make_generator
from tests.support.lora_files import sample_pairs, write_plain_lora
from tests.support.measures import compute_relative_error

CUDA = torch.device("cuda")


@pytest.fixture
def gpu_model():
    return h3_core.load(make_settings(quant="int8", device="cuda"), compiled=False)


@pytest.fixture
def lora_request(tmp_path):
    path = write_plain_lora(tmp_path / "style.safetensors", sample_pairs())
    return replace(BASE_REQUEST, prompt="A red ball.", steps=2, loras=(Lora(path),))


def test_features_run_with_previews(gpu_model, tmp_path):
    # These inputs do not need the ffmpeg program, which a GPU machine may lack.
    clip = write_noise_video(tmp_path / "clip.mp4", 64, 64, num_frames=56, with_audio=True)
    song, mask, latents = (
        write_noise_audio(tmp_path / "song.wav", 10),
        tmp_path / "mask.png",
        tmp_path / "a.safetensors",
    )
    Image.fromarray(np.repeat(np.uint8([[0, 255]]), 32, 1).repeat(64, 0)).save(mask)
    gpu_model.generate(BASE_REQUEST, tmp_path / "first.mp4", latents)
    for fields in (
        {"source": clip, "new_sound": True},
        {"source": clip, "mask": mask, "strength": 0.5},
        {"extend": latents, "soundtrack": song, "duration": 3, "window_prompts": ("On.",)},
    ):
        plan = gpu_model.plan(replace(BASE_REQUEST, **fields))
        *progress, report = gpu_model.write(plan, gpu_model.run(plan, previews=True), tmp_path / "a.mp4")
        assert report.frames == plan.output.num_frames
        assert any(event.preview is not None for event in progress)


def test_lora_matches_cpu(gpu_model, model, lora_request):
    base_request = replace(lora_request, loras=())
    base_latents = generate_latents(gpu_model, base_request)
    assert (
        compute_latents_error(generate_latents(gpu_model, lora_request), generate_latents(model, lora_request)) < 0.05
    )
    assert have_equal_latents(generate_latents(gpu_model, base_request), base_latents)


def test_lora_packing_stays_within_required_bytes(gpu_model, lora_request):
    for request in (lora_request, replace(lora_request, loras=())):  # allocates the libraries' workspaces
        generate_latents(gpu_model, request)
    plan, manager = gpu_model.plan(lora_request), gpu_model.engine.lora_manager
    torch.cuda.reset_peak_memory_stats()
    max_bytes = torch.cuda.memory_allocated() + manager.get_required_bytes(plan.sampling.loras, plan.seq_len)
    with manager.activate("transformer", plan.sampling.loras):
        assert torch.cuda.max_memory_allocated() <= max_bytes


@pytest.mark.parametrize(
    ("precision", "compiled"), [(Precision.INT8, False), (Precision.BF16, False), (Precision.INT8, True)]
)
def test_cuda_graphs_match_eager_chunks(precision, compiled, tmp_path):
    """At full size, with a LoRA and a prompt that changes after the graphs are captured."""
    configs = get_released_configs()
    reference = random_part("transformer", configs["transformer"] | {"num_layers": 2}, precision, CUDA)
    block = reference.blocks[1]
    shapes = (128, block.out.in_features), (block.out.out_features, 128)
    factors = tuple(0.01 * torch.randn(shape, generator=make_generator(4)) for shape in shapes)
    lora_state = LoraState({1: block.pack_lora({DIFFUSERS_LINEARS["out"][0]: factors}, CUDA)})

    def sample_stream(transformer, graphs=None):
        config, chunks, text = StreamConfig(steps=2), split_into_chunks(175, 5), make_text_embedding(transformer).cuda()
        sampler = CausalSampler(transformer, lora_state, config, chunks, (18, 32), text, make_generator(1))
        sampler.graphs, latents = graphs, []
        while not sampler.is_done:
            if sampler.chunk_index == 7:
                sampler.set_prompt(make_text_embedding(transformer, 30).cuda())
            latents.append(sampler.denoise_chunk()[0])
        return torch.cat(latents, 2)

    expected, graphs = sample_stream(reference), CudaGraphCache()
    transformer = copy_with_backend(reference, select_backend(CUDA))
    if compiled:
        others = {name: create_empty_component(name, configs[name], precision) for name in ("vae", "text_encoder")}
        spec = make_stack_specs({"transformer": transformer, **others}, precision, on_gpu=True)[-1]
        stack = h3_aoti.Stack(**vars(spec))
        print(*h3_aoti.build([stack], tmp_path, CUDA), sep="\n")
        h3_aoti.patch_blocks([stack], tmp_path / "package")
    replayed = sample_stream(transformer, graphs)
    assert len(graphs) > 0
    assert torch.equal(replayed, sample_stream(transformer))
    assert compute_relative_error(replayed, expected) < 0.05  # the kernels' KV cache is 8-bit
    assert not compiled or h3_aoti.state([stack]).usage().compiled


@torch.no_grad()
def test_stream_decoder_matches_whole_clip():
    configs, num_frames = get_released_configs(), 107
    vae = random_part("vae", configs["vae"] | {"decoder_num_layers": 2}, Precision.BF16, CUDA)
    audio_vae = random_part("audio_vae", configs["audio_vae"], Precision.BF16, CUDA)
    video = torch.randn(1, 24, geometry.count_video_latents(num_frames), 28, 52, device=CUDA)
    audio = torch.randn(2, 32, geometry.count_audio_latents(num_frames), device=CUDA)
    decoder, segments = StreamDecoder(FullDecoder(vae), audio_vae, num_frames), []
    for chunk in split_into_chunks(num_frames, 5):
        segments += decoder.add_latents(video[:, :, chunk.video], audio[:, :, chunk.audio])
    frames, waveforms = [rgb for rgb, _ in segments], [decode_waveform().to(CUDA) for _, decode_waveform in segments]
    assert torch.equal(torch.cat(frames, 1), torch.cat(list(FullDecoder(vae).iter_frames(video)), 1))
    expected = decode_audio(audio_vae, audio)
    assert (
        compute_relative_error(torch.cat(waveforms, 1)[:, : expected.shape[1]], expected) < 0.02
    )  # cuDNN convolves in TF32
