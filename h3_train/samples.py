"""Sample clips from the current LoRA, written as mp4 files."""

from collections.abc import Sequence
from pathlib import Path

import torch

from h3_engine.distributed.group import broadcast_object
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.pipeline.memory_budget import AUDIO_VAE_BYTES, get_decoder_bytes
from h3_engine.sampling.solver import TensorPair
from h3_engine.vae.decoder import FullDecoder, decode_audio
from h3_engine.vae.host_copy import iter_host_yuv
from h3_engine.weights.load import Weights
from h3_train.clip import Clip
from h3_train.encoding_cache import EncodingCache
from h3_train.placement import BasePlacement
from h3_train.rollouts import run_bidirectional_rollout, run_causal_rollout
from h3_train.sharding import map_over_ranks
from h3_train.trainer import Trainer

_MP4_SETTINGS = {"format": "h3-train-sample", "version": 1}  # not a request's format: no request reproduces a sample


@torch.no_grad()
def write_samples(
    trainer: Trainer,
    prompts: Sequence[Clip],
    cache: EncodingCache,
    weights: Weights,
    placement: BasePlacement,
    directory: Path,
) -> None:
    """Sample on all ranks and decode on rank 0. The seeds are fixed, so only the LoRA differs between saves."""
    if not prompts:
        return
    transformer, config = trainer.transformer, trainer.config
    run_rollout = run_causal_rollout if config.is_causal else run_bidirectional_rollout

    def sample_latents(index: int) -> TensorPair:
        example = cache.load_example(prompts[index])
        generator = torch.Generator().manual_seed(index)
        video, audio = run_rollout(transformer, trainer.student, example, config.sampling, generator).latents
        if not (video.isfinite().all() and audio.isfinite().all()):
            raise FloatingPointError("sampled clip")
        return video.cpu(), audio.cpu()

    def write_files() -> None:
        for number, (prompt, (video, audio)) in enumerate(zip(prompts, latents, strict=True), 1):
            directory.mkdir(exist_ok=True)
            shape, path = prompt.shape, directory / f"step-{trainer.step:06d}-{number}.mp4"
            settings = {**_MP4_SETTINGS, "prompt": prompt.caption, "step": trainer.step}
            decoder_bytes = get_decoder_bytes(shape.width * shape.height, transformer.precision, transformer.backend)
            with Mp4Writer(path, shape.width, shape.height, shape.num_frames, settings) as writer:
                with weights.on_device("audio_vae", AUDIO_VAE_BYTES) as audio_vae:
                    writer.add_audio(decode_audio(audio_vae, audio.to(trainer.device)).cpu().numpy())
                with weights.on_device("vae", decoder_bytes) as vae:
                    for yuv in iter_host_yuv(FullDecoder(vae).iter_frames(video.to(trainer.device))):
                        writer.add_frames(yuv)
        weights.evict()

    with placement.place_for_sampling(max(prompt.seq_len for prompt in prompts)):
        latents = map_over_ranks(sample_latents, range(len(prompts)))
    broadcast_object(write_files)
