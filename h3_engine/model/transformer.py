"""The H3 transformer: diffusers' input and output layers around a stack of fused blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from diffusers import MiniMaxH3Transformer3DModel
from torch import Tensor, nn

from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.kernels.linear_methods import get_activation_dtype
from h3_engine.kernels.reference.attention import make_attention_metadata
from h3_engine.kernels.reference.sdpa import disable_cudnn_attention
from h3_engine.model.adaln_fold import NUM_MODALITIES, AdaLNFold
from h3_engine.model.adaln_table import (
    OUTPUT_LAYER,
    TABLE_SHAPE_KEY,
    AdaLNReplacement,
    AdaLNUpdate,
    fit_affine_map,
    get_adaln_width,
    interpolate_table,
    is_pruned,
)
from h3_engine.model.block import Block, LoraWeights
from h3_engine.model.forward_context import ForwardContext
from h3_engine.model.linear import create_meta_parameter
from h3_engine.settings import Precision

# One forward pass has a timestep for each of these kinds of token; text uses that of VIDEO. Block-causal training
# concatenates one such group of timesteps per chunk.
VIDEO, AUDIO, CONDITION_VIDEO, CONDITION_AUDIO = range(4)
NUM_TIMESTEP_SLOTS = 4
_DEFAULT_CONTEXT = ForwardContext()


@dataclass(frozen=True)
class SequenceLayout:
    """A packed sequence in the order that the blocks receive it: dense tokens, sparse tokens, padding."""

    positions: Tensor  # (tokens, 3) rotary coordinates
    modalities: Tensor  # (tokens,)
    timestep_indices: Tensor  # (tokens,) indices into the `timesteps` of a forward pass
    text_indices: Tensor  # the sequence index of each text, video and audio input token
    video_indices: Tensor
    audio_indices: Tensor
    num_tokens: int  # without padding
    num_dense_tokens: int


@dataclass(frozen=True)
class LoraState:
    """What a request's LoRAs change in the block stack, by block index."""

    block_weights: Mapping[int, LoraWeights] = field(default_factory=dict)
    adaln: tuple[AdaLNUpdate, ...] = ()  # one per LoRA
    fold: AdaLNFold | None = None  # replaces the transformer's own if a LoRA changes the time embedder
    adaln_replacement: AdaLNReplacement | None = None
    # By module name, then by parameter name within the module; see `pipeline.replaced_weights`.
    replaced_parameters: Mapping[str, Mapping[str, nn.Parameter]] = field(default_factory=dict)


@dataclass(frozen=True)
class EmbeddedSequence:
    """The inputs that are constant over the denoising steps. Every tensor outside `layout` is on the device."""

    layout: SequenceLayout
    hidden: Tensor  # (tokens, hidden_size), with the text and conditioning tokens filled in
    modulation_index: Tensor  # int32 (tokens,)
    cos: Tensor  # (tokens, rotary pairs)
    sin: Tensor
    video_indices: Tensor  # the sequence indices of the generated tokens
    audio_indices: Tensor
    lora: LoraState
    empty_lora: LoraWeights  # for the blocks that `lora` does not change


class TimestepConditioning(NamedTuple):
    """The inputs that depend only on the timesteps, which a stream reuses for every chunk."""

    timesteps: Tensor  # (timesteps,), a multiple of NUM_TIMESTEP_SLOTS
    modulations: Tensor  # (blocks, 6, timesteps * NUM_MODALITIES, hidden_size)
    output_modulation: Tensor  # (timesteps, 2 * hidden_size): shift and scale of the output norm


class Transformer(nn.Module):
    def __init__(
        self, config: Mapping[str, Any], precision: Precision, backend: KernelBackend = REFERENCE_BACKEND
    ) -> None:
        super().__init__()
        upstream_config = {key: value for key, value in config.items() if key != TABLE_SHAPE_KEY}
        with init_empty_weights():
            upstream = MiniMaxH3Transformer3DModel.from_config({**upstream_config, "num_layers": 0})
        self.config = {**upstream.config, **config}
        self.precision, self.backend, self.dtype = precision, backend, get_activation_dtype(precision)
        # As in the released model, the patch projections, the time embedder and the output heads are float32.
        self.proj_in, self.audio_proj_in = upstream.proj_in, upstream.audio_proj_in
        self.proj_out, self.audio_proj_out = upstream.proj_out, upstream.audio_proj_out
        self.time_proj, self.rope = upstream.time_proj, upstream.rope
        if is_pruned(config):
            self.adaln_t_table = create_meta_parameter(*config[TABLE_SHAPE_KEY], dtype=torch.float32)
        else:
            self.time_embedder = upstream.time_embedder
        self.context_embedder = upstream.context_embedder.to(self.dtype)
        self.token_refiner = upstream.token_refiner.to(self.dtype)
        self.norm_out = upstream.norm_out.to(self.dtype)
        if is_pruned(config):  # float32, because most of the modulation is in its bias
            self.norm_out.linear = nn.Linear(get_adaln_width(config), 2 * self.config["hidden_size"], device="meta")
        self.fold = AdaLNFold(self.config)
        self.blocks = nn.ModuleList(Block(self.config, precision, backend) for _ in range(config["num_layers"]))

    def get_block(self, index: int) -> Block:
        return cast(Block, self.blocks[index])

    def run_block(self, index: int, *arguments: Any) -> Tensor:
        return self.blocks[index](*arguments)

    def embed_sequence(
        self, layout: SequenceLayout, text: Tensor, video: Tensor, audio: Tensor, lora: LoraState
    ) -> EmbeddedSequence:
        """`text`, `video` and `audio` are on the device, and hold the conditioning tokens and the generated ones."""
        device = text.device
        to_device = partial(Tensor.to, device=device, non_blocking=True)  # a stream's previous pass is still running
        hidden = torch.zeros(len(layout.modalities), self.config["hidden_size"], dtype=self.dtype, device=device)
        if len(text):  # a stream's chunk has no text
            with disable_cudnn_attention():
                hidden[layout.text_indices] = self.token_refiner(self.context_embedder(text.to(self.dtype))[None])[0]
        timestep_slots = layout.timestep_indices % NUM_TIMESTEP_SLOTS
        is_video_condition = timestep_slots[layout.video_indices] != VIDEO
        is_audio_condition = timestep_slots[layout.audio_indices] != AUDIO
        hidden[layout.video_indices[is_video_condition]] = self.proj_in(video[is_video_condition]).to(self.dtype)
        hidden[layout.audio_indices[is_audio_condition]] = self.audio_proj_in(audio[is_audio_condition]).to(self.dtype)
        # diffusers repeats each angle for the two channels of a rotary pair.
        cos, sin = (x.chunk(2, dim=1)[0].to(self.dtype).contiguous() for x in self.rope(to_device(layout.positions)))
        return EmbeddedSequence(
            layout=layout,
            hidden=hidden,
            modulation_index=to_device((layout.timestep_indices * NUM_MODALITIES + layout.modalities).int()),
            cos=cos,
            sin=sin,
            video_indices=to_device(layout.video_indices[~is_video_condition]),
            audio_indices=to_device(layout.audio_indices[~is_audio_condition]),
            lora=lora,
            empty_lora=self.get_block(0).pack_lora({}, device),
        )

    def compute_timestep_embedding(self, timesteps: Tensor) -> Tensor:
        """Return the input of the AdaLN layers: `silu(temb)`, or a pruned transformer's coordinates."""
        if is_pruned(self.config):
            return interpolate_table(self.adaln_t_table, timesteps)
        return F.silu(self.time_embedder(self.time_proj(timesteps)))

    def make_adaln_replacement(
        self, table: Tensor, weights: Mapping[int, Tensor], biases: Mapping[int, Tensor]
    ) -> AdaLNReplacement:
        """Return the pruned layers `weights`, by layer index, which read `table`. The transformer is on the device.

        A layer without an entry in `biases` gets the bias that pruning this transformer onto `table` would give it.
        """
        device = self.fold.basis.device
        embeddings = self.compute_timestep_embedding(torch.linspace(0, 1, len(table), device=device))
        origin = fit_affine_map(table, embeddings)[1].to(device)[None]
        layers = {}
        for index, weight in weights.items():
            bias = biases[index] if index in biases else self._apply_adaln(origin, index, self.fold)[0]
            layers[index] = (weight.to(device, torch.float32, copy=True), bias.to(device, torch.float32, copy=True))
        return AdaLNReplacement(layers, table.to(device))

    def _apply_adaln(self, embedding: Tensor, layer_index: int, fold: AdaLNFold) -> Tensor:
        if layer_index == OUTPUT_LAYER:
            return self.norm_out.linear(embedding.to(self.norm_out.linear.weight.dtype))
        return fold(embedding, layer_index)

    def embed_timesteps(self, timesteps: Tensor, lora: LoraState) -> TimestepConditioning:
        embedding, fold = self.compute_timestep_embedding(timesteps), lora.fold or self.fold
        outputs = lora.adaln_replacement.compute_outputs(timesteps) if lora.adaln_replacement else {}
        for index in range(OUTPUT_LAYER, len(self.blocks)):
            if index not in outputs:
                outputs[index] = self._apply_adaln(embedding, index, fold)
        for update in lora.adaln:
            for index, term in update.compute_outputs(timesteps, embedding).items():
                outputs[index] = outputs[index] + term
        modulations = [outputs[index].view(len(timesteps) * NUM_MODALITIES, 6, -1) for index in range(len(self.blocks))]
        stacked = torch.stack(modulations).to(self.dtype).transpose(1, 2).contiguous()
        return TimestepConditioning(timesteps, stacked, outputs[OUTPUT_LAYER].to(self.dtype))

    def forward(
        self,
        sequence: EmbeddedSequence,
        video: Tensor,
        audio: Tensor,
        conditioning: TimestepConditioning,
        context: ForwardContext = _DEFAULT_CONTEXT,
    ) -> tuple[Tensor, Tensor]:
        """Predict the float32 velocities of the noisy generated tokens `video` and `audio`, each (tokens, channels)."""
        hidden = self.compute_hidden_states(sequence, video, audio, conditioning, context)
        if context.on_video_states is not None:
            context.on_video_states(hidden[sequence.video_indices])
        shift, scale = conditioning.output_modulation.chunk(2, dim=1)

        def apply_head(head: nn.Module, indices: Tensor) -> Tensor:
            normed = self.norm_out.norm(hidden[indices])
            timestep_index = sequence.modulation_index[indices] // NUM_MODALITIES
            return head(torch.addcmul(shift[timestep_index], normed, (1 + scale)[timestep_index]).float())

        video_velocity = apply_head(self.proj_out, sequence.video_indices)
        return video_velocity, apply_head(self.audio_proj_out, sequence.audio_indices)

    def compute_hidden_states(
        self,
        sequence: EmbeddedSequence,
        video: Tensor,
        audio: Tensor,
        conditioning: TimestepConditioning,
        context: ForwardContext = _DEFAULT_CONTEXT,
    ) -> Tensor:
        """Run `forward` up to the output heads, which a pass that only fills the KV cache does not need."""
        hidden = sequence.hidden.index_copy(0, sequence.video_indices, self.proj_in(video).to(self.dtype))
        hidden.index_copy_(0, sequence.audio_indices, self.audio_proj_in(audio).to(self.dtype))
        modulation_index, sharding, kv_cache = sequence.modulation_index, context.sharding, context.kv_cache
        if sharding is not None:  # `cos` and `sin` stay complete, because only attention reads them
            modulation_index = sharding.get_local_shard(modulation_index).clone()
        tensors = [conditioning.modulations, modulation_index, sequence.cos, sequence.sin, *sequence.empty_lora]
        if kv_cache is not None:
            tensors += [kv_cache.write_address, kv_cache.read_address]

        run_blocks = partial(self._run_blocks, sequence, context)
        if context.stack_wrapper is not None:
            run_blocks = partial(context.stack_wrapper, run_blocks)
        if sharding is None:
            return run_blocks(hidden, *tensors)
        sharding.gather_shards(run_blocks(sharding.get_local_shard(hidden), *tensors), hidden)
        return hidden

    def _run_blocks(
        self,
        sequence: EmbeddedSequence,
        context: ForwardContext,
        hidden: Tensor,
        modulations: Tensor,
        modulation_index: Tensor,
        cos: Tensor,
        sin: Tensor,
        empty_lora_a: Tensor,
        empty_lora_b: Tensor,
        empty_lora_rank: Tensor,
        *cache_address: Tensor,
    ) -> Tensor:
        """Use the tensor arguments, not their originals in `sequence` and `context`: a CUDA graph passes copies."""
        attention_arguments = self._make_attention_arguments(sequence.layout, context, cache_address, hidden.device)
        run_block = context.block_fn or self.run_block
        for index in range(len(self.blocks)):
            lora = sequence.lora.block_weights.get(index, (empty_lora_a, empty_lora_b, empty_lora_rank))
            arguments = (hidden, modulations[index], modulation_index, cos, sin, *lora, *attention_arguments[index])
            hidden = run_block(index, *arguments)
        return hidden

    def _make_attention_arguments(
        self, layout: SequenceLayout, context: ForwardContext, cache_address: tuple[Tensor, ...], device: torch.device
    ) -> list[tuple[Any, ...]]:
        """Return the trailing arguments of `Block.forward` for each block, up to the last one that is set."""
        if context.kv_cache is not None:
            return [((*cache_address, *tensors),) for tensors in context.kv_cache.block_tensors]
        num_dense_tokens = layout.num_tokens if context.keep_ratio is None else layout.num_dense_tokens
        metadata = make_attention_metadata(layout.num_tokens, num_dense_tokens, context.keep_ratio or 1.0, device)
        override = () if context.attention_fn is None else (context.attention_fn,)
        return [((), metadata, *override)] * len(self.blocks)
