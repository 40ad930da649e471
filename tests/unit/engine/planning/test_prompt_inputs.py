"""A task's prompt inputs against those of the diffusers pipeline."""

import dataclasses
from unittest.mock import patch

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.encoders import MiniMaxH3Ref2VATextEncoderStep
from diffusers.modular_pipelines.minimax_h3.references import (
    MiniMaxH3AudioReference,
    MiniMaxH3ImageReference,
    MiniMaxH3VideoReference,
)
from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

from h3_engine.plan.conditions import ReferenceCondition
from h3_engine.planning import make_plan
from h3_engine.planning.prompt_inputs import tokenize_prompt, tokenize_prompt_from_shapes
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.request import Reference, Request
from tests.support.media_files import write_audio, write_image, write_video

pytestmark = pytest.mark.slow
PROMPT = " A fox (S1) says <d>[中文] 你好</d>\n\noverall_soundscape: wind. "


class InterceptedCall(Exception):
    """Stops the reference pipeline, and carries the arguments of the intercepted call."""


@pytest.fixture(scope="module")
def released_checkpoint(checkpoint, shared_data):
    directory = shared_data / "checkpoint"
    processor = Qwen3VLProcessor(
        Qwen2VLImageProcessor.from_pretrained(directory / "processor"),
        AutoTokenizer.from_pretrained(directory / "tokenizer"),
        Qwen3VLVideoProcessor.from_pretrained(directory / "processor"),
    )
    return dataclasses.replace(checkpoint, kind="released", processor=processor)


@pytest.fixture(params=["text", "last frame", "both frames", "references"])
def input_fields(request, tmp_path):
    wide, square = write_image(tmp_path / "wide.png", 128, 64), write_image(tmp_path / "square.jpg", 64, 64)
    if request.param == "references":
        short = write_video(tmp_path / "short.mp4", 1.5, 30, 64, 64, clicks_at=[1])  # 36 frames; 22 are encoded
        long = Reference(write_video(tmp_path / "long.mp4", 3, 24, 64, 64, clicks_at=[1]), sound=False)
        return {"references": (short, square, write_audio(tmp_path / "a.wav", 3), long)}
    fields = {
        "text": {},
        "last frame": {"last_frame": wide},
        "both frames": {"first_frame": square, "last_frame": wide},
    }
    return fields[request.param]


def plan_task(checkpoint, **fields):
    (task,) = make_plan(Request(PROMPT, **fields), checkpoint, SamplingParams("quality", 1, 12.0, 3.0, False)).tasks
    return task


def to_upstream_reference(reference):
    waveform = None if reference.waveform is None else torch.from_numpy(reference.waveform)
    if reference.kind == "image":
        return MiniMaxH3ImageReference(Image.fromarray(reference.frames[0]))
    if reference.kind == "video":
        return MiniMaxH3VideoReference(reference.frames, audio=waveform)
    return MiniMaxH3AudioReference(waveform)


def capture_first_call(pipeline, module, task):
    """Return the keyword arguments with which the reference pipeline first calls `module`."""

    def intercept(_module, _args, kwargs):
        raise InterceptedCall(kwargs)

    inputs = {
        {0: "image", -1: "last_image"}[keyframe.anchor]: Image.fromarray(keyframe.image) for keyframe in task.keyframes
    }
    if task.references:
        inputs["references"] = [to_upstream_reference(reference) for reference in task.references]
    pipeline.update_components(canvas_short_edge=64, reference_image_short_edge=64)  # so that it resizes nothing
    with module.register_forward_pre_hook(intercept, with_kwargs=True), pytest.raises(InterceptedCall) as call:
        pipeline(prompt=PROMPT, height=64, width=64, num_frames=task.num_frames, num_inference_steps=2, **inputs)
    return call.value.args[0]


def test_prompt_inputs_and_seq_len_match_upstream(reference_pipeline, checkpoint, input_fields, monkeypatch):
    monkeypatch.setattr(type(reference_pipeline), "min_duration", 2)
    task = plan_task(checkpoint, canvas="64x64", duration=2, **input_fields)
    actual = task.prompt_inputs
    expected = capture_first_call(reference_pipeline, reference_pipeline.text_encoder, task)
    assert torch.equal(expected["input_ids"][0], actual.token_ids)
    assert torch.equal(expected["mm_token_type_ids"][0], actual.token_types)
    expected_vision = {name: value for name, value in expected.items() if "pixel" in name or "grid" in name}
    torch.testing.assert_close(expected_vision, actual.vision_inputs, atol=0, rtol=0)

    modalities = capture_first_call(reference_pipeline, getattr(reference_pipeline, task.transformer), task)[
        "token_tags"
    ]
    assert len(modalities) == task.seq_len
    assert torch.equal(modalities[: len(actual.modalities)], actual.modalities)


def test_text_encoder_and_vae_get_same_pixels(released_checkpoint, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (500, 700, 4), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    task = plan_task(released_checkpoint, references=(tmp_path / "a.png",))
    image = task.references[0].frames[0]
    height, width, _ = image.shape
    # (rows, columns, 2, 2) patches of (channels, time, 16, 16)
    patches = task.prompt_inputs.vision_inputs["pixel_values"].view(height // 32, width // 32, 2, 2, 3, 2, 16, 16)
    normalized = patches[..., 0, :, :].permute(0, 2, 5, 1, 3, 6, 4).reshape(image.shape)
    assert np.array_equal((normalized * 127.5 + 127.5).round(), image)


def test_video_inputs_match_released_processor(released_checkpoint, tmp_path):
    task = plan_task(released_checkpoint, references=(write_video(tmp_path / "a.mp4", 2.2, width=384, height=256),))
    references = [to_upstream_reference(reference) for reference in task.references]
    expected, *_ = MiniMaxH3Ref2VATextEncoderStep()._gather_vision_features(
        released_checkpoint.processor, references, 24
    )
    torch.testing.assert_close(task.prompt_inputs.vision_inputs, expected, atol=0, rtol=0)


def test_tokens_from_shapes_match_released_processor(released_checkpoint):
    references = [
        ReferenceCondition(1, "image", np.zeros((1, 64, 96, 3), np.uint8), None),  # below the processor's minimum
        ReferenceCondition(2, "video", np.zeros((56, 256, 384, 3), np.uint8), np.zeros((2, 800), np.float32)),
        ReferenceCondition(3, "video", np.zeros((22, 32, 32, 3), np.uint8), None),
    ]
    expected = tokenize_prompt(PROMPT, references, released_checkpoint.processor)
    actual = tokenize_prompt_from_shapes(PROMPT, references, released_checkpoint.processor)
    assert torch.equal(actual.token_ids, expected.token_ids)


def test_prompt_reaches_tokenizer_verbatim(released_checkpoint):
    token_ids = plan_task(released_checkpoint).prompt_inputs.token_ids
    assert released_checkpoint.processor.tokenizer.decode(token_ids) == PROMPT
    assert 151_669 in token_ids  # <d>, which Qwen's own tokenizer would split


def test_full_size_image_matches_upstream(reference_pipeline, checkpoint, tmp_path, monkeypatch):
    path = write_image(tmp_path / "a.png", 150, 140)
    task = plan_task(checkpoint, references=(path,), ref_size="full")

    def intercept(_step, _processor, references, _fps):
        raise InterceptedCall(references)

    monkeypatch.setattr(MiniMaxH3Ref2VATextEncoderStep, "_gather_vision_features", intercept)
    reference_pipeline.update_components(reference_image_short_edge=2048)
    with pytest.raises(InterceptedCall) as call:
        reference_pipeline(prompt=PROMPT, references=[MiniMaxH3ImageReference.from_file(path)], num_frames=124)
    assert np.array_equal(call.value.args[0][0].image, task.references[0].frames[0])


def test_video_processor_logs_no_warning(checkpoint, tmp_path):
    path = write_video(tmp_path / "a.mp4", 1)
    with patch("transformers.models.qwen3_vl.video_processing_qwen3_vl.logger") as logger:
        plan_task(checkpoint, references=(path,))
    assert not logger.mock_calls
