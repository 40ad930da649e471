"""The disk cache of encoded captions and clips. A file's name is a digest of all the inputs of its content."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from h3_engine.distributed.env import get_rank, get_world_size
from h3_engine.distributed.group import all_gather_object, broadcast_object
from h3_engine.errors import GenerationError, InputError
from h3_engine.model.transformer import SequenceLayout
from h3_engine.pipeline.memory_budget import AUDIO_VAE_BYTES, VIDEO_ENCODER_BYTES
from h3_engine.pipeline.stages import run_text_encoder
from h3_engine.settings import Precision, Settings
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.vae.encoder import encode_audio, encode_video
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.conversion.shards import compute_component_fingerprint
from h3_engine.weights.load import Weights
from h3_engine.weights.manifest import read_manifest
from h3_engine.weights.store import is_intact_entry, write_store_file
from h3_train.clip import Clip
from h3_train.conditions import build_conditioned_layout, encode_context, load_conditions, tokenize_caption
from h3_train.types import EncodedConditions, Example, LogFn

VERSION = 1  # increment when the same input would be encoded differently
_ENCODERS = ("text_encoder", "vae", "audio_vae")


@dataclass(frozen=True)
class _MediaEncoder:
    """A `ConditionEncoder`, which encodes the targets too."""

    weights: Weights
    device: torch.device
    previous_latents: None = None

    def encode_video(self, frames: np.ndarray) -> Tensor:
        with self.weights.on_device("vae", VIDEO_ENCODER_BYTES) as vae:
            return encode_video(vae, frames, self.device).cpu()

    def encode_audio(self, waveform: np.ndarray) -> Tensor:
        with self.weights.on_device("audio_vae", AUDIO_VAE_BYTES) as audio_vae:
            return encode_audio(audio_vae, waveform, self.device).cpu()


class EncodingCache:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, transformer_name: str = "transformer") -> None:
        self._processor, self._precision = checkpoint.processor, settings.quant
        self._directory = settings.cache / f"encoded-v{VERSION}"
        self._device = torch.device(settings.device)
        self.fingerprints = _get_component_fingerprints(checkpoint, settings.quant, (*_ENCODERS, transformer_name))

    def load_example(self, clip: Clip) -> Example:
        entry = load_file(self._get_text_path(clip))
        conditions = None
        text = entry.pop("text").to(self._device)
        if clip.is_conditioned:
            layout_fields: dict[str, Any] = {name: x if x.ndim else int(x) for name, x in entry.items()}
            conditions = EncodedConditions(
                SequenceLayout(**layout_fields), self._load_pair(self._get_context_path(clip))
            )
        latents = None if clip.media is None else self._load_pair(self._get_latents_path(clip))
        return Example(text, clip.shape, latents, clip.media is None or clip.has_audio, conditions)

    def _load_pair(self, path: Path) -> tuple[Tensor, Tensor]:
        entry = load_file(path)
        return entry["video"].to(self._device), entry["audio"].to(self._device)

    @torch.no_grad()
    def encode_missing(self, clips: Sequence[Clip], weights: Weights, log: LogFn) -> None:
        """Encode the entries that are missing or corrupt, split over the ranks. Each encoder is loaded once."""
        encoder = _MediaEncoder(weights, self._device)
        for path, clip in _iter_local_missing({self._get_text_path(clip): clip for clip in clips}, "captions", log):
            _write_entry(path, clip, f"the caption {clip.caption[:40]!r}", **self._encode_caption(clip, weights))
        targets = {self._get_latents_path(clip): clip for clip in clips if clip.media}
        for path, clip in _iter_local_missing(targets, "clips", log):
            video = encoder.encode_video(clip.read_frames(0, clip.shape.num_frames))
            _write_entry(path, clip, clip.name, video=video, audio=encoder.encode_audio(clip.read_waveform()))
        contexts = {self._get_context_path(clip): clip for clip in clips if clip.is_conditioned}
        for path, clip in _iter_local_missing(contexts, "conditions", log):
            video, audio = encode_context(load_conditions(clip)[0], encoder)
            _write_entry(path, clip, f"the conditions of {clip.name}", video=video, audio=audio)
        weights.evict()
        all_gather_object(None)  # a barrier: every rank reads the entries of the others

    def _encode_caption(self, clip: Clip, weights: Weights) -> dict[str, Tensor]:
        """With conditions, the entry also has the sequence's layout, which depends on the caption's tokens."""
        conditions, _ = load_conditions(clip)
        prompt_inputs = tokenize_caption(clip, conditions, self._processor)
        entry = {"text": run_text_encoder(weights, prompt_inputs, self._device, self._precision)}
        if conditions:
            layout = build_conditioned_layout(clip, conditions, prompt_inputs)
            entry |= {field.name: torch.as_tensor(getattr(layout, field.name)) for field in fields(layout)}
        return entry

    def _get_text_path(self, clip: Clip) -> Path:
        conditions = _describe_conditions(clip) if clip.is_conditioned else []
        return self._get_entry_path("text", self.fingerprints["text_encoder"], clip.caption, *conditions)

    def _get_latents_path(self, clip: Clip) -> Path:
        start = [clip.start_frame] if clip.start_frame else []
        return self._get_entry_path("clip", *self._get_vae_fingerprints(), clip.sha256, clip.shape, *start)

    def _get_context_path(self, clip: Clip) -> Path:
        return self._get_entry_path("context", *self._get_vae_fingerprints(), *_describe_conditions(clip))

    def _get_vae_fingerprints(self) -> tuple[str, str]:
        return self.fingerprints["vae"], self.fingerprints["audio_vae"]

    def _get_entry_path(self, kind: str, *inputs: object) -> Path:
        return self._directory / f"{kind}-{compute_digest(inputs)}.safetensors"


def _describe_conditions(clip: Clip) -> list[object]:
    references = [(file.sha256, selection.size, max_frames) for file, selection, max_frames in clip.references]
    return [clip.shape, clip.anchors and (clip.anchors, clip.sha256, clip.start_frame), references]


def _get_component_fingerprints(checkpoint: Checkpoint, precision: Precision, names: Sequence[str]) -> dict[str, str]:
    if missing := [name for name in names if name not in checkpoint.configs]:
        raise InputError(f"{checkpoint.name} has no {missing[0]}, which training needs; name a complete checkpoint.")
    manifest = read_manifest(checkpoint.directory, checkpoint.name)
    return {
        name: manifest.fingerprints[name] if manifest else compute_component_fingerprint(checkpoint, name, precision)
        for name in names
    }


def _iter_local_missing[T](inputs: dict[Path, T], label: str, log: LogFn) -> Iterator[tuple[Path, T]]:
    """Yield this rank's shard of the `inputs` that have no valid cache file, and log the progress."""
    missing = broadcast_object(lambda: [path for path in inputs if not is_intact_entry(path, path.stem)])
    local_paths = missing[get_rank() :: get_world_size()]
    for index, path in enumerate(local_paths):
        if index % max(1, len(local_paths) // 10) == 0:
            log(f"Encoding {label}: {index * get_world_size()} of {len(missing)} done.")
        yield path, inputs[path]


def _write_entry(path: Path, clip: Clip, input_name: str, **tensors: Tensor) -> None:
    clip.check_files_unchanged()
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise GenerationError(f"The encoding of {input_name} is not finite; remove that clip, or check the checkpoint.")
    write_store_file(path, {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path.stem, 1)
