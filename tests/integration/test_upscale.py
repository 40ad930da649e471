"""Upscaling a new clip, saved latents and a video."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import h3_core
from h3_core import InputError, Progress
from h3_engine.cost.work import count_work
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.media.mp4_metadata import read_settings
from h3_engine.media.probe import probe_media
from h3_engine.media.raw_frames import resize_frames
from h3_engine.media.yuv import rgb_to_yuv420
from h3_engine.model.transformer import VIDEO
from h3_engine.output.clip_writer import make_plan_settings
from h3_engine.planning.upscale import get_first_refinement_step
from h3_engine.sampling.params import SamplingParams
from h3_engine.sampling.sequence_layout import patchify_video
from h3_engine.vae.addon_decoders import upscale_latents
from tests.support.checkpoints import make_settings
from tests.support.features import BASE_REQUEST, get_feature_files, record_forward_calls
from tests.support.generation import count_video_frames, generate_latents, have_equal_latents, make_generator
from tests.support.media_files import write_video

SMALL_REQUEST = replace(BASE_REQUEST, canvas="32x32", steps=3)
REQUEST = replace(SMALL_REQUEST, upscale=True)


def convert_to_yuv(pixels):
    return rgb_to_yuv420(torch.from_numpy(pixels).permute(3, 0, 1, 2) / 255).numpy()


@pytest.mark.parametrize(
    ("steps", "shift", "expected"),
    [(8, 12, 7), (4, 6, 3), (30, 12, 26), (4, 7, 3), (2, 12, 1), (10, 1, 3)],
)
def test_refinement_starts_at_a_low_level_of_the_schedule(steps, shift, expected):
    assert get_first_refinement_step(SamplingParams("test", steps, shift, 3, False)) == expected


def test_new_clip_is_refined_from_its_upscaled_latents(addon_model):
    request = replace(SMALL_REQUEST, first_frame=get_feature_files(addon_model).image)
    small, checkpoint = generate_latents(addon_model, request), replace(addon_model.checkpoint, kind="custom")
    plan = h3_core.plan(replace(request, upscale=True), checkpoint, addon_model.settings)
    calls, outputs = record_forward_calls(addon_model, plan)
    assert outputs.yuv.shape == (56, 96, 64)
    assert np.array_equal(outputs.latents.audio, small.audio)
    assert [each.image.shape for each in plan.conditions] == [(32, 32, 3), (64, 64, 3)]

    *small_calls, (_, video, audio, conditioning, _) = calls
    timestep, generator = conditioning.timesteps[VIDEO], make_generator(request.seed)
    assert (len(small_calls), len(audio), timestep) == (3, 0, small_calls[-1][3].timesteps[VIDEO])
    _, noise = (torch.randn(1, 24, num_latents, 4, 4, generator=generator) for num_latents in (1, 17))
    upscaled = upscale_latents(addon_model.engine.weights.components["upscaler"], torch.tensor(small.video))
    torch.testing.assert_close(video, patchify_video(noise.lerp(upscaled, timestep)))


def test_saved_latents_upscale_like_a_new_clip(addon_model, tmp_path):
    addon_model.generate(SMALL_REQUEST, tmp_path / "small.mp4", latents_path := tmp_path / "small.latents")
    request = replace(REQUEST, source=latents_path, canvas=None, duration=5)
    assert have_equal_latents(generate_latents(addon_model, request), generate_latents(addon_model, REQUEST))
    assert addon_model.plan(request).saved_latents is not None  # so that a server screens them
    assert addon_model.plan(replace(request, duration=9)).warnings[0].startswith("duration is not used")
    with pytest.raises(InputError, match="The latents are 32x32"):
        addon_model.plan(replace(request, canvas="64x64"))


def test_video_keeps_its_length_and_audio(addon_model, tmp_path):
    request = replace(REQUEST, source=get_feature_files(addon_model).clip, canvas="64x32")
    plan = addon_model.plan(request)
    calls, outputs = record_forward_calls(addon_model, plan)
    assert (len(calls), outputs.yuv.shape) == (1, (50, 96, 128))
    assert np.array_equal(outputs.waveform, plan.tasks[0].soundtrack.waveform[:, : outputs.waveform.shape[1]])
    assert "The source" in dict(plan.iter_images())
    assert addon_model.summarize(request).workloads == plan.workloads


@pytest.mark.parametrize(
    ("size", "generated_size", "delivered_size"),
    [
        ((640, 360), (1280, 704), (1280, 720)),
        ((720, 1280), (1472, 2560), (1440, 2560)),
        ((256, 144), (512, 320), (512, 288)),
        ((960, 544), (1920, 1088), (1920, 1088)),
        ((1920, 1080), (2688, 1536), (2688, 1512)),  # from the largest trained canvas, with a warning
    ],
)
def test_video_off_the_grid_doubles_its_own_size(addon_model, tmp_path, size, generated_size, delivered_size):
    source = write_video(tmp_path / "clip.mp4", width=size[0], height=size[1], fps=1, times=[0, 1])
    summary = addon_model.summarize(replace(REQUEST, source=source, canvas=None))
    assert (summary.output.width, summary.output.height) == generated_size
    assert summary.output.delivered_size == delivered_size
    assert any("is scaled from" in warning for warning in summary.warnings) == (size == (1920, 1080))
    assert not any("cropped" in warning for warning in summary.warnings)


@pytest.mark.parametrize(("width", "height"), [(128, 80), (80, 128), (140, 72), (118, 90)])
def test_video_off_the_grid_keeps_the_whole_picture(addon_model, tmp_path, width, height):
    pixels = np.zeros((24, height, width, 3), np.uint8)
    pixels[:, 4:-4, 4:-4] = 255
    with Mp4Writer(source := tmp_path / "clip.mp4", width, height, len(pixels), {}) as writer:
        writer.add_audio(np.zeros((2, 1), np.float32))
        writer.add_frames(convert_to_yuv(pixels))
    Image.fromarray(pixels[0]).save(first_frame := tmp_path / "first.png")
    plan = addon_model.plan(replace(REQUEST, source=source, canvas=None, first_frame=first_frame))
    settings = make_plan_settings(plan)
    repeated = replace(REQUEST, source=source, canvas=settings["canvas"], output_size=settings["output_size"])
    frames = plan.tasks[0].upscale_source.frames
    assert np.array_equal(addon_model.plan(repeated).tasks[0].upscale_source.frames, frames)

    # Repeating each pixel stands in for the model.
    upscaled = convert_to_yuv(frames[:1].repeat(2, axis=1).repeat(2, axis=2))
    rows, columns = np.nonzero(resize_frames(upscaled, plan.output.delivered_size)[0, : 2 * height] > 128)
    borders = [columns.min(), rows.min(), 2 * width - 1 - columns.max(), 2 * height - 1 - rows.max()]
    assert borders == pytest.approx([8] * 4, abs=2)

    def measure_borders(image):
        """Return the widths of the left, right, top and bottom black borders, with subpixel precision."""
        darkness = 1 - image[..., 0] / 255
        row, column = darkness[len(darkness) // 2], darkness[:, darkness.shape[1] // 2]
        return np.array([half.sum() for line in (row, column) for half in np.split(line, 2)])

    assert measure_borders(plan.tasks[0].keyframes[0].image) == pytest.approx(2 * measure_borders(frames[0]), abs=1)
    assert not any("cropped" in warning for warning in plan.warnings)


def test_report_progress_and_settings(addon_model, tmp_path):
    plan = addon_model.plan(REQUEST)
    *events, report = addon_model.write(plan, addon_model.run(plan), path := tmp_path / "large.mp4")
    assert [event for event in events if event.stage == "sample"] == [Progress("sample", done, 4) for done in range(5)]
    assert (report.width, report.steps, probe_media(path).size, count_video_frames(path)) == (64, 3, (64, 64), 56)
    assert "latent upscaling (the last 1 of 3 steps at the full size)" in report.approximations
    assert read_settings(path).items() >= {"canvas": "32x32", "upscale": True, "steps": 3}.items()


def test_cost_and_seeds_cover_both_passes(addon_model):
    plan, small = addon_model.plan(replace(REQUEST, variations=2)), addon_model.summarize(SMALL_REQUEST)
    assert [(task.seed, task.base_task.seed) for task in plan.tasks] == [(7, 7), (8, 8)]
    work = count_work(plan.workloads[0])
    assert (work["steps"], work["row_steps"]) == (4, 3 * small.seq_len + plan.seq_len)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"steps": 1}, "2 steps or more"),
        ({"duration": 20}, "at most 15 s"),
        ({"canvas": "2080x1024"}, "4160x2048"),
        ({"canvas": "1344x768", "duration": 15}, "tokens, over the limit"),
        ({"window_prompts": ("It stops.",)}, "upscale and window_prompts"),
        ({"source": "clip.mp4", "strength": 0.5}, "upscale and strength"),
    ],
)
def test_invalid_requests_are_refused(addon_model, fields, message):
    with pytest.raises(InputError, match=message):
        addon_model.plan(replace(REQUEST, **fields))


def test_long_source_is_refused(addon_model, tmp_path):
    with pytest.raises(InputError, match="upscale takes a clip of at most 15 s"):
        addon_model.plan(replace(REQUEST, source=write_video(tmp_path / "long.mp4", fps=1, times=[0, 10, 20])))


def test_checkpoint_without_upscaler_is_refused(checkpoint):
    with pytest.raises(InputError, match="H3_UPSCALER_FILE"):
        h3_core.plan(REQUEST, checkpoint, make_settings())
