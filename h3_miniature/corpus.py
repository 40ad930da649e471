"""Scenes and prompts, encoded once. A scene is periodic, so one VAE chunk yields its latents at any time."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from h3_engine.geometry import CHUNK_FRAMES, PATCH, count_audio_latents
from h3_engine.model.text_encoder import NUM_LAYERS, PromptInputs
from h3_engine.plan.conditions import ReferenceCondition
from h3_engine.planning.prompt_inputs import tokenize_prompt
from h3_engine.sampling.sequence_layout import patchify_audio, patchify_video
from h3_engine.vae.encoder import encode_audio
from h3_miniature import prompts, scenes
from h3_miniature.audio_vae import ACTIVE_CHANNELS as ACTIVE_AUDIO_CHANNELS
from h3_miniature.scenes import LOOP_FRAMES, TRAIN_SUBJECTS, Scene, Subject
from h3_miniature.tensor_dataset import build_dataset
from h3_miniature.text_encoder import PROMPT_SCENES
from h3_miniature.video_vae import NUM_FEATURES, extract_features

# The tasks that have their own prompts, and the probability that such a prompt names the color and the shape.
_APPEARANCE_PROBABILITY = {"text": 1, "first": 0.5, "last": 0.5, "both": 0.5, "reference": 0.2, "unnamed middle": 0}
_PROMPT_BATCH_SIZE = 128


@dataclass(frozen=True)
class EncodedPrompt:
    subject: Subject
    inputs: PromptInputs
    embeddings: Tensor  # (tokens, text_dim)
    keyword_mask: Tensor  # bool (tokens,): the tokens that an example must keep


@dataclass(frozen=True)
class EncodedScene:
    scene: Scene
    features: Tensor  # `extract_features` of the first VAE chunk's frames
    audio_latents: Tensor  # (2, active channels, latents), over LOOP_FRAMES

    def get_video_tokens(self, start_frame: int, frames_per_latent: Sequence[int]) -> Tensor:
        shift = scenes.DIRECTIONS[self.scene.subject.direction] * PATCH  # latents per VAE chunk
        loop = torch.cat([self.features.roll(shift * index, -1) for index in range(LOOP_FRAMES // CHUNK_FRAMES)])
        last_frames = start_frame + torch.tensor(frames_per_latent).cumsum(0) - 1
        latents = torch.cat([loop[(last_frames - 3) % LOOP_FRAMES], loop[last_frames % LOOP_FRAMES]], dim=1)
        latents[torch.tensor(frames_per_latent) == 1, :NUM_FEATURES] = 0
        return patchify_video(latents.transpose(0, 1)[None])

    def get_audio_tokens(self, latent_range: range) -> Tensor:
        return patchify_audio(self.audio_latents[..., np.array(latent_range) % self.audio_latents.shape[-1]])


@dataclass(frozen=True)
class Corpus:
    prompts: Mapping[str, list[EncodedPrompt]]  # by task
    scenes: Mapping[Subject, list[EncodedScene]]


@torch.no_grad()
def build_corpus(text_encoder: Any, processor: Any, audio_vae: Any, filters: Tensor, size: int) -> Corpus:
    """Encode about `size` scenes and as many prompts."""
    rng, num_subjects = random.Random(0), len(TRAIN_SUBJECTS)
    sampled = [scenes.sample_scene(subject, rng) for subject in TRAIN_SUBJECTS * -(-size // num_subjects)]
    features = build_dataset(partial(_encode_first_chunk, filters), sampled, torch.device("cpu"))["features"]
    audio_by_phase = _encode_audio_loops(audio_vae, text_encoder.device)
    encoded = [EncodedScene(scene, features[index], audio_by_phase[scene.phase]) for index, scene in enumerate(sampled)]
    prompt_counts = {task: max(1, size // (2 if task == "text" else 8)) for task in _APPEARANCE_PROBABILITY}
    return Corpus(
        {task: _encode_prompts(task, count, text_encoder, processor, rng) for task, count in prompt_counts.items()},
        {subject: encoded[index::num_subjects] for index, subject in enumerate(TRAIN_SUBJECTS)},
    )


def _encode_first_chunk(filters: Tensor, scene: Scene) -> dict[str, Tensor]:
    return {"features": extract_features(scenes.render_frames(scene, np.arange(CHUNK_FRAMES)), filters)}


def _encode_audio_loops(audio_vae: Any, device: torch.device) -> Tensor:
    """Return (phases, 2, active channels, latents): one loop per phase, cut from the middle of two to avoid edges."""
    length = count_audio_latents(LOOP_FRAMES)
    loops = []
    for phase in range(scenes.NUM_PHASES):
        waveform = scenes.render_audio(Scene(scenes.SUBJECTS[0], 0, phase), 2 * LOOP_FRAMES)[:1]
        loops.append(encode_audio(audio_vae, waveform, device)[..., length // 2 :][..., :length].cpu())
    return torch.stack(loops).roll(length // 2, -1)[:, :, :ACTIVE_AUDIO_CHANNELS].expand(-1, 2, -1, -1)


def _encode_prompts(
    task: str, count: int, text_encoder: Any, processor: Any, rng: random.Random
) -> list[EncodedPrompt]:
    """The text encoder gets any image of the right subject: the transformer learns its position from the latents."""
    prompt_scene = PROMPT_SCENES.get(task, PROMPT_SCENES["text"])
    tokenized = []
    encoded = []
    keyword_ids = torch.tensor([token for word in prompts.KEYWORDS for token in processor.tokenizer.encode(word)])
    for _ in range(count):
        subject = rng.choice(TRAIN_SUBJECTS)
        images = [scenes.render_frames(scenes.sample_scene(subject, rng), np.arange(1)) for _ in prompt_scene.labels]
        references = [ReferenceCondition(number, "image", image, None) for number, image in enumerate(images, 1)]
        text = prompts.sample_training_prompt(subject, prompt_scene, rng, rng.random() < _APPEARANCE_PROBABILITY[task])
        tokenized.append((subject, tokenize_prompt(text, references, processor)))
    tokenized.sort(key=lambda pair: len(pair[1].token_ids))
    for start in range(0, count, _PROMPT_BATCH_SIZE):  # the encoder is causal, so right padding has no effect
        subjects, batch = zip(*tokenized[start : start + _PROMPT_BATCH_SIZE], strict=True)
        tensors = {name: torch.cat([inputs.vision_inputs[name] for inputs in batch]) for name in batch[0].vision_inputs}
        tensors["input_ids"] = pad_sequence([inputs.token_ids for inputs in batch], batch_first=True)
        tensors["mm_token_type_ids"] = pad_sequence([inputs.token_types for inputs in batch], batch_first=True)
        tensors = {name: tensor.to(text_encoder.device) for name, tensor in tensors.items()}
        outputs = text_encoder.model(**tensors, use_cache=False, output_hidden_states=True)
        for subject, inputs, states in zip(subjects, batch, outputs.hidden_states[NUM_LAYERS].cpu(), strict=True):
            embeddings = states[: len(inputs.token_ids)]
            keyword_mask = torch.isin(inputs.token_ids, keyword_ids)
            encoded.append(EncodedPrompt(subject, replace(inputs, vision_inputs={}), embeddings, keyword_mask))
    return encoded
