"""Training examples for every task, laid out by the code that lays out inference requests and streams.

An example keeps a fixed number of tokens: those nearest to one frame, with a random fraction of the audio tokens. Each
token carries its position, so a part of a long clip costs no more than a short clip, and all tasks share a batch.
"""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from h3_engine import geometry
from h3_engine.geometry import CHUNK_FRAMES, CHUNK_LATENTS, GRID, OVERLAP_FRAMES, OVERLAP_LATENTS, PATCH, Window
from h3_engine.model.transformer import CONDITION_VIDEO, SequenceLayout
from h3_engine.pipeline.layout import pack_task
from h3_engine.plan.conditions import Condition, KeyframeCondition, OverlapCondition, ReferenceCondition
from h3_engine.plan.tasks import ClipTask
from h3_engine.sampling.chunks import Chunk, build_chunk_layout, build_text_layout, get_first_audio_latent
from h3_engine.sampling.params import SamplingParams
from h3_engine.sampling.sequence_layout import build_sequence_layout
from h3_miniature.corpus import Corpus, EncodedPrompt
from h3_miniature.scenes import HEIGHT, SHAPES, WIDTH
from packing import AUDIO_TAG

# Per token: "positions", "modalities", "timestep_indices", "input_types" (the modality, or -1 for any token of the text
# encoder), "shape_labels", and the clean "values", zero-padded to text_dim. A stream's example also has "groups".
Example = dict[str, Tensor]

_BLANK_IMAGE = np.zeros((HEIGHT, WIDTH, 3), np.uint8)  # a layout depends only on an image's size
_PATCH_GRID = (HEIGHT // GRID, WIDTH // GRID)
_FRAME_COUNTS = (56, 73, 90, 124, 124, 124, 141, 192, 277)
_MAX_CHUNK_INDEX = 420  # five minutes


class ExampleSize(NamedTuple):
    num_tokens: int
    audio_keep_range: tuple[float, float]  # from which the probability of keeping an audio token is sampled


def sample_clip_example(corpus: Corpus, task_weights: Mapping[str, float], size: ExampleSize, seed: int) -> Example:
    rng = random.Random(seed)
    (task_name,) = rng.choices(list(task_weights), list(task_weights.values()))
    prompt = rng.choice(corpus.prompts.get(task_name, corpus.prompts["text"]))
    scene, reference_scene = rng.choices(corpus.scenes[prompt.subject], k=2)
    task, center_frame = _sample_task(task_name, prompt, size.num_tokens, rng)
    window = task.window

    target = scene.get_video_tokens(window.start, geometry.get_frames_per_latent(window.num_frames))
    video = [scene.get_video_tokens(window.start + keyframe.frame_index, [1]) for keyframe in task.keyframes]
    if task.references:
        video.append(reference_scene.get_video_tokens(rng.randrange(CHUNK_FRAMES), [1]))
    num_image_tokens = sum(map(len, video))
    audio = [scene.get_audio_tokens(window.audio_range)]
    if task.overlap is not None:
        video.append(target[: OVERLAP_LATENTS * _PATCH_GRID[0] * _PATCH_GRID[1]])
        audio.insert(0, scene.get_audio_tokens(window.audio_range[: task.overlap.num_audio_latents]))

    masks = _sample_conditioning_masks(task_name, window, center_frame, rng)
    layout = build_sequence_layout(pack_task(task), prompt.inputs.modalities, *masks)
    example = _build_example(layout, prompt, torch.cat([*video, target]), torch.cat(audio))
    times = example["positions"][:, 0]
    distances = (times - times[layout.video_indices[-len(target)]] - geometry.count_audio_latents(center_frame)).abs()
    distances[layout.video_indices[:num_image_tokens]] = -1
    return _keep_nearest_tokens(example, distances, prompt, size, rng)


def sample_stream_example(corpus: Corpus, size: ExampleSize, seed: int) -> Example:
    """Sample a stream's first chunk and four consecutive ones. The leading chunks may be clean, as in the KV cache.

    The text and each chunk form a group, and a token attends to no later group.
    """
    rng = random.Random(seed)
    prompt = rng.choice(corpus.prompts["text"])
    scene = rng.choice(corpus.scenes[prompt.subject])
    text_length = len(prompt.embeddings)
    num_cached = rng.choice((0, 0, 1, 2, 3, 3))
    num_skipped = rng.choice((0, rng.randrange(20), rng.randrange(_MAX_CHUNK_INDEX))) if num_cached == 3 else 0

    def mark_clean(layout: SequenceLayout) -> SequenceLayout:
        return replace(layout, timestep_indices=layout.timestep_indices + CONDITION_VIDEO)

    empty, frames_per_latent = prompt.embeddings[:0], geometry.get_frames_per_latent(OVERLAP_FRAMES)[:CHUNK_LATENTS]
    groups = [_build_example(mark_clean(build_text_layout(text_length, origin=text_length)), prompt, empty, empty)]
    for position, chunk_index in enumerate((0, *range(num_skipped + 1, num_skipped + 5))):
        start, end = chunk_index * CHUNK_LATENTS, (chunk_index + 1) * CHUNK_LATENTS
        chunk = Chunk(range(start, end), range(get_first_audio_latent(start), get_first_audio_latent(end)))
        layout = build_chunk_layout(chunk, _PATCH_GRID[0] * PATCH, _PATCH_GRID[1] * PATCH, origin=text_length)
        layout = mark_clean(layout) if position < num_cached else layout
        video = scene.get_video_tokens(chunk_index * CHUNK_FRAMES, frames_per_latent)
        groups.append(_build_example(layout, prompt, video, scene.get_audio_tokens(chunk.audio)))
    example = {name: torch.cat([group[name] for group in groups]) for name in groups[0]}
    example["groups"] = torch.cat([torch.full_like(group["modalities"], index) for index, group in enumerate(groups)])
    return _keep_nearest_tokens(example, example["groups"].float(), prompt, size, rng)


def _build_example(layout: SequenceLayout, prompt: EncodedPrompt, video: Tensor, audio: Tensor) -> Example:
    values = torch.zeros(layout.num_tokens, prompt.embeddings.shape[1], dtype=torch.float16)
    text = prompt.embeddings[: len(layout.text_indices)]
    for indices, tokens in ((layout.text_indices, text), (layout.video_indices, video), (layout.audio_indices, audio)):
        values[indices, : tokens.shape[1]] = tokens.half()
    labels = {
        "modalities": layout.modalities,
        "timestep_indices": layout.timestep_indices,
        "input_types": layout.modalities.index_fill(0, layout.text_indices, -1),
        "shape_labels": torch.full_like(layout.modalities, SHAPES.index(prompt.subject.shape)),
    }
    return {"positions": layout.positions.float(), "values": values} | {name: x.char() for name, x in labels.items()}


def _keep_nearest_tokens(
    example: Example, distances: Tensor, prompt: EncodedPrompt, size: ExampleSize, rng: random.Random
) -> Example:
    """Keep the tokens with the smallest `distances`. Up to a sixth of them are text tokens, keywords first."""
    uniform = torch.rand(len(distances), generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    is_dropped_audio = (example["input_types"] == AUDIO_TAG) & (uniform > rng.uniform(*size.audio_keep_range))
    distances = distances + 1e4 * is_dropped_audio
    text_indices = (example["input_types"] < 0).nonzero()[:, 0]
    text_indices = text_indices[(uniform[text_indices] - prompt.keyword_mask.float()).argsort()]
    distances[text_indices] = torch.where(torch.arange(len(text_indices)) < size.num_tokens // 6, -1, 2e4)
    kept_indices = distances.argsort(stable=True)[: size.num_tokens]
    return {name: values[kept_indices] for name, values in example.items()}


def _sample_task(name: str, prompt: EncodedPrompt, min_tokens: int, rng: random.Random) -> tuple[ClipTask, int]:
    """Return a task with blank conditions, and the frame around which the example's tokens are kept."""
    num_frames = rng.choice([n for n in _FRAME_COUNTS if geometry.count_clip_tokens(n, HEIGHT, WIDTH) >= min_tokens])
    first = KeyframeCondition("first", "", 0, _BLANK_IMAGE, anchor=0)
    last = KeyframeCondition("last", "", num_frames - 1, _BLANK_IMAGE, anchor=-1)
    middle = KeyframeCondition("middle", "", rng.randrange(1, num_frames - 1), _BLANK_IMAGE)
    conditions: dict[str, tuple[Condition, ...]] = {
        "first": (first,),
        "last": (last,),
        "both": (first, last),
        "middle": (middle,),
        "unnamed middle": (middle,),
        "reference": (ReferenceCondition(1, "image", _BLANK_IMAGE[None], None),),
    }
    task = ClipTask(
        width=WIDTH,
        height=HEIGHT,
        seed=0,
        sampling=SamplingParams("", 1, 1, 1, False),
        prompt_inputs=prompt.inputs,
        conditions=conditions.get(name, ()),
        window=Window.from_length(num_frames),
    )
    if name == "extend":
        start = CHUNK_FRAMES * rng.choice((0, rng.randrange(20), rng.randrange(_MAX_CHUNK_INDEX)))
        num_audio_latents = geometry.count_overlap_audio_latents(start) if rng.random() < 0.9 else 0
        overlap = OverlapCondition((WIDTH, HEIGHT), num_audio_latents)
        task = replace(task, conditions=(overlap,), window=replace(task.window, start=start))
        return task, OVERLAP_FRAMES + rng.randrange(-4, 12)
    if task.keyframes and rng.random() < 0.85:
        return task, rng.choice(task.keyframes).frame_index
    return task, rng.randrange(num_frames)


def _sample_conditioning_masks(
    task_name: str, window: Window, center_frame: int, rng: random.Random
) -> tuple[Tensor, Tensor]:
    """Return which video and audio tokens of the target stay clean. A retake starts or ends at `center_frame`."""
    first_frames = np.cumsum([0, *geometry.get_frames_per_latent(window.num_frames)])  # of each latent, then the end
    video = torch.full((len(first_frames) - 1, *_PATCH_GRID), task_name == "dub")
    audio = torch.full((len(window.audio_range),), task_name in ("soundtrack", "mask"))
    if task_name == "mask":
        video[:] = torch.tensor(rng.choices((True, False), k=video[0].numel())).view(_PATCH_GRID)
    if task_name == "retake":
        center = int(np.searchsorted(first_frames, center_frame))
        length = rng.randint(2, 20)
        starts_at_center = rng.random() < 0.6
        start, end = (
            (center, min(center + length, len(video))) if starts_at_center else (max(center - length, 0), center)
        )
        audio_start, audio_end = (geometry.count_audio_latents(first_frames[index]) for index in (start, end))
        video[:start] = video[end:] = True
        audio[:audio_start] = audio[audio_end:] = True
    return video.flatten(), audio.repeat(2)
