import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from h3_engine.errors import InputError
from h3_engine.media.image import read_image
from h3_engine.media.probe import probe_keyframe
from h3_engine.pipeline.layout import pack_task
from h3_engine.schema.request import Keyframe, Reference
from packing import minimax_h3_packed_sequence_ref2va_blocks
from tests.support.media_files import find_click_times, read_frame_indices, write_video


def get_size(plan):
    return plan.output.width, plan.output.height


def test_defaults(plan_clip):
    plan = plan_clip(kind="released")
    assert (plan.mode, get_size(plan), plan.output.num_frames, plan.warnings) == ("t2va", (960, 544), 124, ())
    assert plan.seq_len == len(plan.tasks[0].prompt_inputs.token_ids) + 2 * 207 + 37 * 17 * 30
    assert get_size(plan_clip()) == (96, 64)


def test_seed_is_random_unless_provided(plan_clip):
    assert len({plan_clip().output.seed for _ in range(3)}) == 3
    assert [plan_clip(seed=seed).output.seed for seed in (0, 7.0, np.int64(8), 2**63 - 1)] == [0, 7, 8, 2**63 - 1]


def test_variations_are_tasks_with_consecutive_seeds(plan_clip):
    plan = plan_clip(seed=5, variations=3)
    assert [(task.seed, task.inputs_cached) for task in plan.tasks] == [(5, False), (6, True), (7, True)]
    assert plan.num_windows == 1


@pytest.mark.parametrize(("duration", "num_frames"), [(2, 56), (4, 107), (5, 124), (5.2, 141), (15, 362), (15.1, 362)])
def test_duration_rounds_up(plan_clip, duration, num_frames):
    assert plan_clip(duration=duration).output.num_frames == num_frames


@pytest.mark.parametrize("digits", [2, 3, 20])
def test_reported_duration_round_trips(plan_clip, digits):
    for num_frames in range(56, 363, 17):
        assert plan_clip(duration=round(num_frames / 24, digits)).output.num_frames == num_frames


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"first_frame": "wide.png"}, (960, 544)),
        ({"last_frame": "tall.png"}, (640, 832)),
        ({"first_frame": "wide.png", "last_frame": "tall.png"}, (960, 544)),
        ({"first_frame": "strip.png"}, (1408, 352)),
        ({"first_frame": "icon.png"}, (736, 736)),
        ({"first_frame": "tall.png", "canvas": "960x544 · 16:9 fast"}, (960, 544)),
    ],
)
def test_keyframes_set_size_and_are_cropped_to_it(plan_clip, fields, size):
    plan = plan_clip(kind="released", **fields)
    (task,) = plan.tasks
    assert (plan.mode, get_size(plan), task.references) == ("fl2va", size, ())
    images = {{0: "first_frame", -1: "last_frame"}[keyframe.anchor]: keyframe.image for keyframe in task.keyframes}
    assert images.keys() == fields.keys() - {"canvas"}
    for field, image in images.items():
        assert np.array_equal(image, read_image(probe_keyframe(Path(fields[field])), size))
        assert image.shape == (size[1], size[0], 3)


@pytest.mark.parametrize(
    ("ref_size", "expected"),
    [
        ("match", [(960, 544), (192, 96), (128, 64)]),
        pytest.param("full", [(3648, 2048), (4096, 2048), (1440, 704)], marks=pytest.mark.slow),
    ],
)
def test_reference_sizes(plan_clip, ref_size, expected):
    plan = plan_clip(kind="released", references=("wide.png", "small.png", "silent.mp4"), ref_size=ref_size)
    assert (plan.mode, get_size(plan)) == ("ref2va", (960, 544))
    assert [reference.frames.shape[2:0:-1] for reference in plan.tasks[0].references] == expected


def test_reference_start_offsets_frames_and_audio(plan_clip):
    (video,) = plan_clip(references=[Reference("long.mkv", start=3)], duration=2).tasks[0].references
    assert read_frame_indices(video.frames)[:5] == [90, 91, 93, 94, 95]
    assert (len(video.frames), video.waveform.shape) == (56, (2, 74_666))
    assert find_click_times(video.waveform) == pytest.approx([1], abs=0.002)


def test_labels_are_numbered_per_kind(plan_clip, checkpoint):
    plan = plan_clip(
        references=("clip.mp4", "small.png", "voice.wav", Reference("clip.mp4", sound=False), "silent.mp4")
    )
    labels = plan.reference_labels
    assert labels == (("<Video 1>", "<Audio 1>"), ("<Picture 1>",), ("<Audio 2>",), ("<Video 2>",), ("<Video 3>",))
    text = checkpoint.processor.tokenizer.decode(plan.tasks[0].prompt_inputs.token_ids)
    positions = [text.index(f"{label}: ") for group in labels for label in reversed(group)]
    assert positions == sorted(positions)


def test_max_reference_count_is_accepted(plan_clip):
    plan = plan_clip(references=["small.png"] * 6 + ["clip.mp4"] * 3 + ["voice.wav"] * 3)
    assert len(plan.tasks[0].references) == 12


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"canvas": "496x270"}, "The canvas 496x270 became 512x256"),
        ({"canvas": "1920x1088"}, "larger than the 1344x768"),
        ({"first_frame": "wide.png", "canvas": "128x224"}, "wide.png is cropped to fit 128x224, which cuts 68%"),
        ({"first_frame": "animated.gif"}, "animated.gif has several frames"),
        ({"references": [Reference("long.mkv", 1)]}, "long.mkv is trimmed to the clip's length: only 1 s to 6.17 s"),
        ({"references": ["silent.mp4"]}, "silent.mp4 gives 1.50 s"),
        ({"references": ["clip.mp4"]}, "Of the 48 frames of clip.mp4, the first 39"),
        ({"references": ["late_audio.mp4"], "duration": 2}, "late_audio.mp4 has no audio in the part that is used"),
        ({"references": ["long.mkv"] * 2, "duration": 10}, "The video references total 18.0 s"),
    ],
)
def test_modified_input_gets_warning(plan_clip, fields, warning):
    assert any(warning in text for text in plan_clip(**fields).warnings)


def test_ordinary_inputs_get_no_warning(plan_clip):
    assert plan_clip(kind="released", first_frame="wide.png").warnings == ()
    references = ("tall.png", Reference("late_audio.mp4", 20 / 24), "voice.wav")
    assert plan_clip(canvas="224x128", references=references).warnings == ()


def test_pickled_plan_holds_only_model_inputs(plan_clip):
    plan = plan_clip(references=["wide.png", "clip.mp4"], duration=15)
    (task,) = plan.tasks
    image, video = task.references
    arrays = [image.frames, video.frames, video.waveform, *task.prompt_inputs.vision_inputs.values()]
    assert len(pickle.dumps(plan)) < sum(array.nbytes for array in arrays) + 30_000


def test_later_window_has_continuation_layout(plan_clip):
    plan = plan_clip(
        canvas="64x32", duration=32.75, window_prompts=("A much longer prompt.",), references=("image.png",)
    )
    windows = [
        (task.window.start, task.num_frames, task.overlap and task.overlap.num_audio_latents) for task in plan.tasks
    ]
    assert windows == [(0, 277, None), (255, 277, 37), (510, 277, 37)]
    (first, second, third), size = plan.tasks, {"latent_h": 2, "latent_w": 4}
    expected = minimax_h3_packed_sequence_ref2va_blocks(
        text_len=len(second.prompt_inputs.token_ids),
        latent_t=82,
        audio_t=887 - 425,
        ref_blocks=[{"kind": "image", **size}, {"kind": "latent_guide", "latent_t": 7, "ref_audio_t": 37, **size}],
        temporal_offset=425.0,
        **size,
    )
    packed = pack_task(second)
    assert all(torch.equal(packed[key], value) for key, value in expected.items() if key != "video_spans")
    assert torch.equal(third.prompt_inputs.token_ids, second.prompt_inputs.token_ids)
    assert plan.seq_len == second.seq_len > first.seq_len


def test_keyframe_goes_to_window_that_generates_it(plan_clip):
    keyframes = tuple(Keyframe(index / 24, "image.png") for index in (72, 73))
    plan = plan_clip(
        duration=5, window_prompts=("On.",), keyframes=keyframes, first_frame="image.png", last_frame="image.png"
    )
    indices = [sorted(task.window.start + keyframe.frame_index for keyframe in task.keyframes) for task in plan.tasks]
    assert indices == [[0, 72], [73, 123]]


def test_extension_keyframe_time_starts_after_base(plan_clip):
    (task,) = plan_clip(extend="valid.latents", keyframes=(Keyframe(0, "image.png"),)).tasks
    packed = pack_task(task)
    times = packed["img_position_ids"][packed["img_pos"], 0]
    assert times[0] == pytest.approx(len(task.prompt_inputs.token_ids) + 56 * 5 / 3)


def test_base_video_on_grid_keeps_size(plan_clip):
    assert get_size(plan_clip(extend="clip.mp4")) == (128, 64)
    assert get_size(plan_clip(source="clip.mp4", strength=1)) == (128, 64)


def test_base_video_off_grid_is_scaled(plan_clip, tmp_path):
    plan = plan_clip(extend=write_video(tmp_path / "off_grid.mp4", 1, width=320, height=180))
    assert get_size(plan) == (96, 64)
    assert "scaled from 320x180" in plan.warnings[-1]


def write_transparent_mask(path, color):
    layer = Image.new("RGBA", (128, 64), (255, 255, 255, 0))
    layer.paste(color, (40, 8, 56, 24))
    layer.save(path)
    return path


def test_transparent_mask_selects_white_paint(plan_clip, tmp_path):
    mask = write_transparent_mask(tmp_path / "mask.png", "white")
    (task,) = plan_clip(source="clip.mp4", mask=mask, canvas="128x64").tasks
    assert np.argwhere(task.source_video.spatial_mask).tolist() == [[0, 1]]


def test_transparent_mask_with_dark_paint_is_rejected(plan_clip, tmp_path):
    mask = write_transparent_mask(tmp_path / "mask.png", "black")
    with pytest.raises(InputError, match=r"mask\.png has both dark and transparent parts"):
        plan_clip(source="clip.mp4", mask=mask, canvas="128x64")
