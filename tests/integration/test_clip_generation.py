"""Whole requests on the miniature, against diffusers' pipeline."""

from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import h3_core
from benchmarks.synthetic_media import write_noise_audio, write_noise_image, write_noise_video
from h3_core import GenerationError, InputError, Progress
from h3_engine.kernels.backend import KernelBackend
from h3_engine.media.yuv import rgb_to_yuv420
from h3_engine.pipeline.clip import run_clip_task
from h3_engine.pipeline.task_context import TaskContext
from h3_engine.sampling import denoise
from tests.support.checkpoints import make_settings
from tests.support.generation import (
    CLIP_REQUEST,
    STREAM_REQUEST,
    collect_outputs,
    compute_latents_error,
    generate_latents,
    get_first_latents,
    have_equal_latents,
    run_reference_pipeline,
)
from tests.support.measures import compute_relative_error


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    return {
        "first": write_noise_image(directory / "first.png", 120, 80),
        "last": write_noise_image(directory / "last.png", 70, 90),
        "tall": write_noise_image(directory / "tall.png", 64, 96),
        "video": write_noise_video(directory / "video.mp4", 64, 64, num_frames=52, with_audio=True),
        "silent": write_noise_video(directory / "silent.mp4", 96, 32, num_frames=48, with_audio=False),
        "voice": write_noise_audio(directory / "voice.wav", duration=2.1),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "file_keys", "fields"),
    [
        ("t2va", {}, {}),
        ("t2va", {}, {"canvas": "32x32", "duration": 15, "steps": 1}),
        ("fl2va", {"first_frame": "first"}, {"canvas": "288x288", "steps": 1}),  # four VAE tiles
        ("fl2va", {"last_frame": "last"}, {}),
        ("fl2va", {"first_frame": "first", "last_frame": "last"}, {}),
        ("ref2va", {"references": ("tall",)}, {}),
        ("ref2va", {"references": ("video", "tall", "voice", "silent")}, {"duration": 3}),
    ],
)
def test_mode_matches_diffusers(model, reference_pipeline, files, mode, file_keys, fields):
    inputs = {
        field: files[keys] if isinstance(keys, str) else tuple(files[key] for key in keys)
        for field, keys in file_keys.items()
    }
    plan = model.plan(replace(CLIP_REQUEST, **inputs, **fields))
    latents, waveform, yuv = collect_outputs(model.run(plan))
    expected = run_reference_pipeline(reference_pipeline, plan)

    assert plan.mode == mode
    assert compute_relative_error(latents.video, expected["latents"]) < 1e-4
    assert compute_relative_error(latents.audio, expected["audio_latents"]) < 1e-4
    assert compute_relative_error(waveform, expected["audio"][0]) < 1e-3
    expected_yuv = rgb_to_yuv420(expected["videos"][0].transpose(0, 1)).numpy()
    assert len(yuv) == plan.output.num_frames
    assert np.abs(yuv.astype(int) - expected_yuv).max() <= 1


def test_generate_writes_mp4_latents_and_report(model, tmp_path):
    report = model.generate(CLIP_REQUEST, tmp_path / "clip.mp4", tmp_path / "clip.safetensors")

    assert (report.task, report.width, report.height, report.frames) == ("t2va", 96, 64, 56)
    assert (report.steps, report.seed, report.quant, report.compiled) == (3, 7, "fp32", False)
    assert "not MiniMax-H3" in report.warnings[0]
    assert "not MiniMax-H3" in model.status()
    with av.open(tmp_path / "clip.mp4") as clip:
        assert clip.streams.video[0].frames == 56
        assert clip.streams.audio[0].codec_context.channels == 2
    saved = load_file(tmp_path / "clip.safetensors")
    assert saved["video"].shape == (1, 24, 17, 4, 6)
    assert saved["audio"].shape == (2, 32, 93)
    assert np.array_equal(saved["video"], generate_latents(model, CLIP_REQUEST).video)


def test_prompt_cache_is_keyed_by_text_and_images(model, files):
    calls = []
    with model.engine.weights.components["text_encoder"].register_forward_hook(lambda *_: calls.append(1)):
        request = replace(CLIP_REQUEST, prompt="Said twice.", first_frame=files["first"], steps=1)
        first, second = generate_latents(model, request), generate_latents(model, request)
        assert len(calls) == 1
        assert np.array_equal(first.video, second.video)
        generate_latents(model, replace(request, first_frame=files["last"]))
        assert len(calls) == 2


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_padding_tokens_do_not_affect_output(precision, monkeypatch):
    settings = make_settings(quant=precision)
    expected = generate_latents(h3_core.load(settings, compiled=False), CLIP_REQUEST)
    monkeypatch.setattr(h3_core, "select_backend", lambda *_, **__: KernelBackend(masks_padding=True))
    model = h3_core.load(settings, compiled=False)
    (task,) = model.plan(CLIP_REQUEST).tasks

    def corrupt_padding(block, arguments):
        assert len(arguments[0]) == 1024
        arguments[0][task.seq_len :] = 1e4

    for block in model.engine.weights.components["transformer"].blocks:
        block.register_forward_pre_hook(corrupt_padding)
    model.engine.fixed_length = 1024
    padded = get_first_latents(run_clip_task(model.engine, task, TaskContext()))
    assert compute_latents_error(padded, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "bound"), [("bf16", 0.03), ("int8", 0.05), ("fp8", 0.1), ("nvfp4", 0.3)])
def test_precision_is_close_to_fp32(model, files, tmp_path, precision, bound):
    request = replace(CLIP_REQUEST, first_frame=files["first"])
    quantized_model = h3_core.load(make_settings(quant=precision), compiled=False)
    report = quantized_model.generate(request, tmp_path / "clip.mp4", tmp_path / "latents")
    actual, expected = load_file(tmp_path / "latents"), generate_latents(model, request)

    assert 1e-4 < compute_relative_error(actual["video"], expected.video) < bound
    assert 1e-4 < compute_relative_error(actual["audio"], expected.audio) < bound
    assert (f"{precision} linears" in report.approximations) == (precision != "bf16")


@pytest.mark.slow
def test_sparse_attention_skips_only_the_first_step(monkeypatch):
    model = h3_core.load(make_settings(quant="int8"), compiled=False)
    (task,) = model.plan(replace(CLIP_REQUEST, canvas="256x160", steps=4, attention="sparse")).tasks
    blocks, metadata = model.engine.weights.components["transformer"].blocks, []
    for block in blocks:
        block.register_forward_pre_hook(lambda _, arguments: metadata.append(arguments[-1].tolist()))

    assert not denoise.get_sparse_steps(task.sampling, 12_287)
    monkeypatch.setattr(denoise, "SPARSE_MIN_SEQ_LEN", 0)
    *_, finished = model.run_task(task, TaskContext())

    expected_dense_tokens = task.seq_len - 17 * 8 * 5
    is_sparse = np.array([num_dense == expected_dense_tokens for _, num_dense, _ in metadata]).reshape(4, len(blocks))
    assert is_sparse[1:].all()
    assert not is_sparse[0].any()
    assert any("sparse attention (20% of blocks, 3 of 4 steps)" in line for line in finished.approximations)


def test_non_finite_step_raises_and_leaves_no_file(model, tmp_path):
    calls = []

    def overflow_at_second_step(block, arguments, output):
        calls.append(1)
        return output * float("inf") if len(calls) == 2 else output

    block = model.engine.weights.components["transformer"].blocks[1]
    with block.register_forward_hook(overflow_at_second_step), pytest.raises(GenerationError, match="at step 2 of 3"):
        model.generate(CLIP_REQUEST, tmp_path / "clip.mp4")
    assert len(calls) == 2
    assert not list(tmp_path.iterdir())


def test_closing_run_stops_within_one_step(model):
    calls = []
    with model.engine.weights.components["transformer"].register_forward_hook(lambda *_: calls.append(1)):
        events = model.run(model.plan(replace(CLIP_REQUEST, steps=10)))
        next(event for event in events if event == Progress("sample", 2, 10))
        events.close()
    assert len(calls) == 2
    assert torch.is_grad_enabled()


def test_renoise_sampler_is_seeded(model):
    (task,) = model.plan(CLIP_REQUEST).tasks
    task = replace(task, sampling=replace(task.sampling, sampler="renoise"))
    first, second = (get_first_latents(model.run_task(task, TaskContext())) for _ in range(2))
    assert have_equal_latents(first, second)
    assert compute_relative_error(first.video, generate_latents(model, CLIP_REQUEST).video) > 0.1


def test_unsupported_precision_is_rejected_before_loading(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    with pytest.raises(InputError, match=r"nvfp4 needs a GPU of compute capability 10.0.*has 9.0"):
        h3_core.load(make_settings(quant="nvfp4", device="cuda", model_repo="/nowhere"))


def test_gpu_fallback_uses_unquantized_attention(monkeypatch, tmp_path):
    monkeypatch.setattr(h3_core, "select_backend", lambda *_, **__: KernelBackend(is_gpu_fallback=True))
    monkeypatch.delattr("h3_engine.kernels.reference.attention.attend")
    report = h3_core.load(make_settings(quant="int8"), compiled=False).generate(CLIP_REQUEST, tmp_path / "clip.mp4")
    assert "int8 linears" in report.approximations
    assert "attention" not in " ".join(report.approximations)


def test_writers_reject_other_plan_type(model, tmp_path):
    with pytest.raises(InputError, match="use write_stream"):
        model.write(model.plan(STREAM_REQUEST), [], tmp_path / "out.mp4")
    with pytest.raises(InputError, match="use write"):
        model.write_stream(model.plan(CLIP_REQUEST), [], tmp_path / "out.mp4")
