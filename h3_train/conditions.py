"""A clip's keyframes and references, as the `Condition` objects and the sequence that inference builds from them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from h3_engine.geometry import Window
from h3_engine.model.text_encoder import PromptInputs
from h3_engine.model.transformer import SequenceLayout
from h3_engine.pipeline.layout import pack_task
from h3_engine.plan.conditions import Condition, KeyframeCondition, ReferenceCondition
from h3_engine.plan.tasks import ClipTask
from h3_engine.planning.prompt_inputs import tokenize_prompt
from h3_engine.planning.references import load_reference
from h3_engine.sampling.latent_state import ConditionEncoder, LatentState
from h3_engine.sampling.params import SamplingParams
from h3_engine.sampling.sequence_layout import build_sequence_layout, patchify_audio, patchify_video
from h3_engine.sampling.solver import TensorPair
from h3_train.clip import Clip

_KEYFRAME_NAMES = {0: "first", -1: "last"}
_UNUSED_SAMPLING = SamplingParams("", 1, 1, 1, False)  # a task needs one, but it does not affect the packing


def load_conditions(clip: Clip) -> tuple[tuple[Condition, ...], list[str]]:
    """Return the conditions, in the order of their tokens, and warnings. Keyframes are the clip's own frames."""
    warnings = []
    conditions: list[Condition] = []
    for anchor in clip.anchors:
        name, frame_index = _KEYFRAME_NAMES[anchor], anchor % clip.shape.num_frames
        image = clip.read_frames(frame_index, 1)[0]
        conditions.append(KeyframeCondition(f"{name}-frame", f"The {name} frame", frame_index, image, anchor))
    for number, reference in enumerate(clip.references, 1):
        condition, reference_warnings = load_reference(reference.selection, reference.max_frames, number)
        conditions.append(condition)
        warnings += reference_warnings
    return tuple(conditions), warnings


def tokenize_caption(
    clip: Clip, conditions: Sequence[Condition], processor: Any, tokenize: Callable[..., PromptInputs] = tokenize_prompt
) -> PromptInputs:
    """As in inference, the text encoder reads the references or, if there are none, the keyframes."""
    references = [condition for condition in conditions if isinstance(condition, ReferenceCondition)]
    images = [condition.image[None] for condition in conditions if isinstance(condition, KeyframeCondition)]
    references = references or [ReferenceCondition(n, "image", image, None) for n, image in enumerate(images, 1)]
    return tokenize(clip.caption, references, processor)


def build_conditioned_layout(
    clip: Clip, conditions: tuple[Condition, ...], prompt_inputs: PromptInputs
) -> SequenceLayout:
    task = ClipTask(
        width=clip.shape.width,
        height=clip.shape.height,
        seed=0,
        sampling=_UNUSED_SAMPLING,
        prompt_inputs=prompt_inputs,
        conditions=conditions,
        window=Window.from_length(clip.shape.num_frames),
    )
    return build_sequence_layout(pack_task(task), prompt_inputs.modalities)


def encode_context(conditions: Sequence[Condition], encoder: ConditionEncoder) -> TensorPair:
    """Return the clean video and audio tokens that precede the target. Without audio, that tensor has shape (0,)."""
    state = LatentState()
    for condition in conditions:
        condition.apply(state, condition.encode(encoder))
    audio = [torch.empty(0), *map(patchify_audio, state.context_audio)]
    return torch.cat(list(map(patchify_video, state.context_video))), torch.cat(audio)
