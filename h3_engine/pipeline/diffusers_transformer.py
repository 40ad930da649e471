"""The adapter that runs our transformer behind the class and signature of diffusers'."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerOutput
from torch import Tensor

from h3_engine.errors import InputError
from h3_engine.model.transformer import NUM_TIMESTEP_SLOTS, LoraState, SequenceLayout, Transformer


def _make_unsupported_method(name: str) -> Callable[..., NoReturn]:
    def raise_unsupported(*_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"{name} is not supported after accelerate_pipeline, which converts the weights and merges the loaded "
            "LoRAs; load the pipeline again to change it."
        )

    return raise_unsupported


class AcceleratedTransformer(MiniMaxH3Transformer3DModel):
    """`install_transformer` gives a loaded model this class, so that every reference to that model stays valid."""

    model: Transformer
    has_merged_loras: bool
    device_type: str  # the one that the kernel backend is for
    prepare_forward: Callable[[], None]

    def forward(
        self,
        hidden_states: Tensor,
        audio_hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        timestep_indices: Tensor,
        token_tags: Tensor,
        position_ids: Tensor,
        video_indices: Tensor,
        audio_indices: Tensor,
        text_indices: Tensor,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        self._check_call(hidden_states, attention_kwargs or {})
        self.prepare_forward()
        model = self.model
        seq_len = len(token_tags)
        outputs = []
        # No video or audio token is embedded as a condition, since diffusers' model predicts all of them.
        layout = SequenceLayout(
            position_ids, token_tags, timestep_indices, text_indices, video_indices[:0], audio_indices[:0], seq_len, 0
        )
        with torch.no_grad():
            timesteps = torch.cat([timestep, timestep[-1:].expand(-len(timestep) % NUM_TIMESTEP_SLOTS)])
            conditioning = model.embed_timesteps(timesteps.float(), LoraState())
            batch = zip(encoder_hidden_states, hidden_states.float(), audio_hidden_states.float(), strict=True)
            for text, video, audio in batch:
                sequence = model.embed_sequence(layout, text, video[:0], audio[:0], LoraState())
                sequence = replace(sequence, video_indices=video_indices, audio_indices=audio_indices)
                outputs.append(model(sequence, video, audio, conditioning))
        video, audio = map(torch.stack, zip(*outputs, strict=True))
        return MiniMaxH3TransformerOutput(sample=video, audio_sample=audio) if return_dict else (video, audio)

    def _check_call(self, hidden_states: Tensor, attention_kwargs: dict[str, Any]) -> None:
        if hidden_states.device.type != self.device_type:
            raise InputError(
                f'The accelerated transformer runs on {self.device_type}; call pipe.to("{self.device_type}").'
            )
        if self.has_merged_loras and attention_kwargs.get("scale", 1.0) != 1.0:
            raise InputError(
                "attention_kwargs has a LoRA scale, but accelerate_pipeline has merged the LoRAs; "
                "set their scales with set_adapters before it."
            )
        if torch.is_grad_enabled() and hidden_states.requires_grad:
            raise InputError("The accelerated transformer computes no gradients; call it under torch.no_grad().")

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(argument, torch.dtype) for argument in (*args, *kwargs.values())):
            raise InputError("H3_QUANT sets the accelerated transformer's precision; pass only a device to `to`.")
        return super().to(*args, **kwargs)

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype


for _name in (
    "add_adapter",
    "delete_adapters",
    "disable_adapters",
    "disable_lora",
    "enable_cache",
    "enable_group_offload",
    "enable_layerwise_casting",
    "enable_parallelism",
    "load_lora_adapter",
    "save_pretrained",
    "set_adapter",
    "set_adapters",
    "set_attn_processor",
    "unfuse_lora",
    "unload_lora",
):
    setattr(AcceleratedTransformer, _name, _make_unsupported_method(_name))


def install_transformer(
    upstream: Any, model: Transformer, device_type: str, prepare_forward: Callable[[], None] = lambda: None
) -> None:
    """Replace the layers of diffusers' transformer `upstream` with `model`. `prepare_forward` precedes each call."""
    upstream.has_merged_loras = bool(vars(upstream).pop("peft_config", None))
    for name, _ in list(upstream.named_children()):
        delattr(upstream, name)
    upstream.__class__ = AcceleratedTransformer
    upstream.model, upstream.device_type, upstream.prepare_forward = model, device_type, prepare_forward
    if hasattr(upstream, "_old_forward"):  # what the hook of diffusers' automatic CPU offloading calls
        upstream._old_forward = AcceleratedTransformer.forward.__get__(upstream)
