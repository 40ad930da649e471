"""The block-causal sampler of streams: it denoises one chunk at a time, attending to a KV cache of earlier ones."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from h3_engine.geometry import PATCH
from h3_engine.kernels.reference.kv_cache import CacheSlot
from h3_engine.model.forward_context import ForwardContext, KVCacheView
from h3_engine.model.transformer import EmbeddedSequence, LoraState, SequenceLayout, TimestepConditioning, Transformer
from h3_engine.sampling.chunks import Chunk, build_chunk_layout, build_text_layout, get_context_chunks
from h3_engine.sampling.cuda_graphs import CudaGraphCache
from h3_engine.sampling.kv_cache import SINK_ENTRY, TEXT_ENTRY, KVCache, get_slot_tiles
from h3_engine.sampling.params import SamplingParams
from h3_engine.sampling.sequence_layout import patchify_audio, patchify_video, unpatchify_audio, unpatchify_video
from h3_engine.sampling.solver import Sigmas, TensorPair, add_noise, get_step_sigmas, predict_clean
from h3_engine.schema.stream_config import CLEAN_TIMESTEP, StreamConfig


class NoiseLevel(NamedTuple):
    sigmas: Sigmas
    conditioning: TimestepConditioning  # a stream has so few timesteps that each is embedded once


class PendingEntry(NamedTuple):
    """A prompt or a chunk whose keys and values are not committed to the cache yet."""

    entry_index: int
    sequence: EmbeddedSequence
    slot: CacheSlot
    address: tuple[Tensor, Tensor]  # (write, read)


class CausalSampler:
    """Call `denoise_chunk` until `is_done`."""

    def __init__(
        self,
        transformer: Transformer,
        lora_state: LoraState,
        config: StreamConfig,
        chunks: Sequence[Chunk],
        latent_size: tuple[int, int],  # (height, width)
        text: Tensor,  # the text encoder's output, on the device
        generator: torch.Generator,  # on the CPU, so that a seed gives the same noise on every GPU
        *,
        max_text_tokens: int = 0,  # the capacity for later prompts, if they may be longer than `text`
        num_cached_chunks: int = 0,  # if more than `config.window` must stay cached; attention still uses the window
    ) -> None:
        self.transformer, self.lora_state, self.config, self.chunks = transformer, lora_state, config, chunks
        self.latent_size = latent_size
        self.generator = generator
        self.device = text.device
        self.origin = len(text)  # the rotary time at which the media start
        self.chunk_index = 0  # of the next chunk
        slot_tiles = get_slot_tiles(
            chunks, latent_size, max(len(text), max_text_tokens), max(config.window, num_cached_chunks)
        )
        self.cache = KVCache(transformer, slot_tiles, self.device)
        # Set this to replay CUDA graphs. They hold the weights' addresses, so replace it if those may have changed.
        self.graphs: CudaGraphCache | None = None
        step_sigmas = get_step_sigmas(SamplingParams.from_stream_config(config))
        self.noise_levels = [self._embed_sigmas(sigmas) for sigmas in step_sigmas]
        self._clean_level = self._embed_sigmas((1 - CLEAN_TIMESTEP, 1 - CLEAN_TIMESTEP))
        self._uncommitted: tuple[PendingEntry, TensorPair] | None = None
        self._sink_moments: tuple[Tensor, Tensor] | None = None
        self.set_prompt(text)

    @property
    def is_done(self) -> bool:
        return self.chunk_index == len(self.chunks)

    @torch.no_grad()
    def set_prompt(self, text: Tensor) -> None:
        """Replace the prompt for all later chunks. The cached chunks are not recomputed."""
        self.commit_chunk()
        no_tokens = self._sample_noise(Chunk(range(0), range(0)))
        entry = self._prepare_entry(TEXT_ENTRY, build_text_layout(len(text), self.origin), text, no_tokens)
        self._write_cache(entry, no_tokens)

    @torch.no_grad()
    def prefill(self, video: Tensor, audio: Tensor) -> None:
        """Use clean latents as the next chunk. Chunk 0 becomes the attention sink and is never evicted."""
        self.commit_chunk()
        tokens = patchify_video(video), patchify_audio(audio)
        self._finish_chunk(self.prepare_chunk(self.chunk_index, tokens), tokens)

    @torch.no_grad()
    def denoise_chunk(self) -> TensorPair:
        """Return the next chunk's latents: video (1, 24, latents, height, width) and audio (2, 32, latents)."""
        self.commit_chunk()
        tokens = clean = self._sample_noise(self.chunks[self.chunk_index])
        entry = self.prepare_chunk(self.chunk_index, tokens)
        for step_index, level in enumerate(self.noise_levels):
            if step_index:
                tokens = self._compute_step_input(step_index, tokens, clean)
            clean = self.estimate_clean(entry, tokens, level)
        clean = self._match_moments(clean[0]), clean[1]
        self._finish_chunk(entry, clean)
        if self.config.noisy_context:  # the last step's keys and values are cached as they are
            self.cache.commit_entry(entry.entry_index, entry.slot)
            self._uncommitted = None
        return self.unpatchify_chunk(entry.entry_index, clean)

    @torch.no_grad()
    def commit_chunk(self) -> None:
        """Cache the last chunk with a forward pass on its clean latents. If not called, the next chunk does it."""
        if self._uncommitted is not None:
            (entry, clean), self._uncommitted = self._uncommitted, None
            noise = self._sample_noise(self.chunks[entry.entry_index])
            self._write_cache(entry, add_noise(clean, noise, self._clean_level.sigmas))

    def build_layout(self, chunk_index: int) -> SequenceLayout:
        return build_chunk_layout(self.chunks[chunk_index], *self.latent_size, self.origin)

    def prepare_chunk(self, chunk_index: int, tokens: TensorPair) -> PendingEntry:
        return self._prepare_entry(chunk_index, self.build_layout(chunk_index), tokens[0].new_empty(0), tokens)

    def estimate_clean(self, entry: PendingEntry, tokens: TensorPair, level: NoiseLevel) -> TensorPair:
        """Run the transformer on noisy `tokens` and return its estimate of the clean ones."""
        video, audio = self.transformer(entry.sequence, *tokens, level.conditioning, self._make_context(entry))
        return predict_clean(tokens[0], video, level.sigmas[0]), predict_clean(tokens[1], audio, level.sigmas[1])

    def unpatchify_chunk(self, chunk_index: int, tokens: TensorPair) -> TensorPair:
        video = unpatchify_video(tokens[0], len(self.chunks[chunk_index].video), *self.latent_size)
        return video, unpatchify_audio(tokens[1])

    @torch.no_grad()
    def _embed_sigmas(self, sigmas: Sigmas) -> NoiseLevel:
        timesteps = 1 - torch.tensor(sigmas * 2, device=self.device)
        return NoiseLevel(sigmas, self.transformer.embed_timesteps(timesteps, self.lora_state))

    def _sample_noise(self, chunk: Chunk) -> TensorPair:
        config = self.transformer.config
        num_audio_tokens = 2 * len(chunk.audio)
        shapes = (
            (chunk.count_tokens(*self.latent_size) - num_audio_tokens, config["in_channels"] * PATCH**2),
            (num_audio_tokens, config["audio_in_channels"]),
        )
        pin_memory = self.device.type == "cuda"  # so that the copy does not wait for the previous step
        video, audio = (torch.randn(shape, generator=self.generator, pin_memory=pin_memory) for shape in shapes)
        return video.to(self.device, non_blocking=True), audio.to(self.device, non_blocking=True)

    def _prepare_entry(self, index: int, layout: SequenceLayout, text: Tensor, tokens: TensorPair) -> PendingEntry:
        context_entries = [] if index == TEXT_ENTRY else [TEXT_ENTRY, *get_context_chunks(index, self.config.window)]
        slot = self.cache.get_slot(index, layout.num_tokens)
        sequence = self.transformer.embed_sequence(layout, text, *tokens, self.lora_state)
        return PendingEntry(index, sequence, slot, self.cache.make_address(context_entries, slot))

    def _make_context(self, entry: PendingEntry) -> ForwardContext:
        shapes_repeat = self.config.window < entry.entry_index < len(self.chunks) - 1  # once the window is full
        stack_wrapper = self.graphs.run if self.graphs is not None and shapes_repeat else None
        return ForwardContext(kv_cache=KVCacheView(*entry.address, self.cache.tensors), stack_wrapper=stack_wrapper)

    def _write_cache(self, entry: PendingEntry, tokens: TensorPair) -> None:
        conditioning = self._clean_level.conditioning
        self.transformer.compute_hidden_states(entry.sequence, *tokens, conditioning, self._make_context(entry))
        self.cache.commit_entry(entry.entry_index, entry.slot)

    def _compute_step_input(self, step_index: int, previous_input: TensorPair, clean: TensorPair) -> TensorPair:
        sigmas, previous_sigmas = self.noise_levels[step_index].sigmas, self.noise_levels[step_index - 1].sigmas
        if self.config.sampler == "renoise":
            return add_noise(clean, self._sample_noise(self.chunks[self.chunk_index]), sigmas)
        # An Euler step interpolates toward the previous input where renoise interpolates toward fresh noise.
        return add_noise(clean, previous_input, (sigmas[0] / previous_sigmas[0], sigmas[1] / previous_sigmas[1]))

    def _match_moments(self, video: Tensor) -> Tensor:
        """Move each channel's mean and std toward the attention sink's.

        Audio is not matched: over so short a time, its moments are its loudness and its pitch.
        """
        if self._sink_moments is None or not self.config.match_moments:
            return video
        (std, mean), (sink_std, sink_mean) = _compute_moments(video), self._sink_moments
        matched = (_unflatten_channels(video) - mean) * (sink_std / std.clamp_min(1e-6)) + sink_mean
        return video.lerp(matched.flatten(1), self.config.match_moments)

    def _finish_chunk(self, entry: PendingEntry, clean: TensorPair) -> None:
        if self.chunk_index == SINK_ENTRY:
            self._sink_moments = _compute_moments(clean[0])
        self.chunk_index += 1
        self._uncommitted = None if self.is_done else (entry, clean)  # no chunk attends to the last one


def _unflatten_channels(video: Tensor) -> Tensor:
    return video.unflatten(1, (-1, PATCH**2))


def _compute_moments(video: Tensor) -> tuple[Tensor, Tensor]:
    """Return the per-channel (std, mean) of video tokens."""
    return torch.std_mean(_unflatten_channels(video), dim=(0, 2), correction=0, keepdim=True)
