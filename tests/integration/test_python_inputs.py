"""Inputs in memory, `generate_arrays`, and wrong types."""

import gc
import io
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import h3_core
from h3_engine.errors import InputError
from h3_engine.media.probe import probe_media
from h3_engine.media.video import iter_frames
from h3_engine.schema.constraints import validate_request
from h3_engine.schema.request import Keyframe, Lora, Request, Shot
from tests.support.generation import CLIP_REQUEST, STREAM_REQUEST
from tests.support.lora_files import sample_pairs, write_plain_lora
from tests.support.media_files import decode_frames_with_ffmpeg, make_tone

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
FRAMES = np.stack([np.roll(PIXELS, index, 1) for index in range(56)])
WAVEFORM = np.random.default_rng(1).uniform(-0.5, 0.5, (2, 80_000)).astype(np.float32)


def encode_png():
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "PNG")
    return file  # positioned at its end


def plan_task(model, **fields):
    return model.plan(replace(CLIP_REQUEST, **fields)).tasks[0]


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(PIXELS),
        PIXELS,
        PIXELS / 255,
        torch.tensor(PIXELS).permute(2, 0, 1)[None] / 255,
        encode_png().getvalue(),
        encode_png(),
    ],
    ids=["pil", "uint8", "float", "tensor", "bytes", "file"],
)
def test_image_in_memory_is_read_exactly(model, image):
    task = plan_task(model, first_frame=image, keyframes=[Keyframe(1, image)])
    assert [np.array_equal(keyframe.image, PIXELS) for keyframe in task.keyframes] == [True, True]
    assert np.array_equal(plan_task(model, references=[image]).references[0].frames[0], PIXELS)


def test_opened_photo_keeps_its_orientation(model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(path := tmp_path / "photo.jpg", exif=exif)
    with Image.open(path) as photo:
        actual, expected = (plan_task(model, first_frame=source).keyframes[0].image for source in (photo, path))
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("audio", [WAVEFORM, WAVEFORM.T, (torch.tensor(WAVEFORM), 32_000), (32_000, WAVEFORM)])
def test_audio_array_is_a_soundtrack(model, audio):
    waveform = plan_task(model, soundtrack=audio).soundtrack.waveform
    assert np.allclose(waveform[:, :70_000], WAVEFORM[:, :70_000], atol=1e-6)


def test_sample_rate_of_a_pair_sets_the_duration():
    request = validate_request(replace(CLIP_REQUEST, soundtrack=(48_000, np.ones(96_000, np.int16))))
    assert probe_media(request.soundtrack).duration == pytest.approx(2)


@pytest.mark.parametrize("video", [FRAMES, [Image.fromarray(frame) for frame in FRAMES]], ids=["array", "list"])
def test_video_in_memory_is_lossless(video):
    request = validate_request(replace(CLIP_REQUEST, extend=video))
    assert np.array_equal(np.stack(list(iter_frames(probe_media(request.extend), 0, (96, 64)))), FRAMES)


def test_lora_storyboard_and_shot_files_may_be_in_memory(model, tmp_path):
    write_plain_lora(path := tmp_path / "style.safetensors", sample_pairs())
    assert plan_task(model, loras=[Lora(path.read_bytes())]).sampling.loras.loras[0].adapter.targets
    assert len(model.plan(replace(CLIP_REQUEST, storyboard=b'{"shots": [{"prompt": "Dawn."}]}')).shots) == 1
    task = plan_task(model, storyboard=[Shot("Dawn.", first_frame=PIXELS)])
    assert np.array_equal(task.keyframes[0].image, PIXELS)


def test_temporary_file_lives_as_long_as_its_plan(model):
    plan = model.plan(replace(CLIP_REQUEST, first_frame=PIXELS))
    path = Path(plan.request.first_frame)
    assert pickle.loads(pickle.dumps(plan.request)).first_frame == path
    gc.collect()
    assert path.is_file()
    del plan
    gc.collect()
    assert not path.parent.exists()


def test_sizes_may_be_pairs(model):
    plan = model.plan(replace(CLIP_REQUEST, canvas=(64, np.int64(96)), output_size=[64, 90]))
    assert (plan.output.width, plan.output.height, plan.output.delivered_size) == (64, 96, (64, 90))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("first_frame", 7, "first_frame is 7"),
        ("first_frame", PIXELS * 1.0, "first_frame has pixels from 0 to 255"),
        ("first_frame", PIXELS.astype(np.int64), "first_frame has pixels of int64"),
        ("last_frame", np.zeros((8, 8, 8)), r"last_frame is an array with the shape \(8, 8, 8\)"),
        ("last_frame", io.StringIO("text"), 'last_frame is a file .* open it with "rb"'),
        ("soundtrack", np.full(100, np.nan), "soundtrack is an array with values that are not finite"),
        ("soundtrack", (WAVEFORM, 32), "soundtrack has the sample rate 32"),
        ("references", [np.zeros((0, 3))], "reference 1 is an array"),
        ("references", PIXELS, "references is"),
        ("canvas", (96.5, 64), "canvas is"),
        ("prompt", PIXELS, "prompt is"),
        ("duration", PIXELS, "duration is"),
        ("seed", "7", "seed is"),
    ],
)
def test_wrong_value_names_its_field(model, field, value, message):
    with pytest.raises(InputError, match=message) as raised:
        model.plan(replace(CLIP_REQUEST, **{field: value}))
    assert raised.value.param == field


def test_wrong_arguments_are_input_errors(model):
    for call, message in (
        (lambda: model.generate("A fox.", "fox.mp4"), "request is 'A fox.'"),
        (lambda: model.generate(CLIP_REQUEST, io.BytesIO()), "output is"),
        (lambda: model.plan(replace(CLIP_REQUEST, first_frame=b"text")), r"first_frame \(in memory\)"),
        (lambda: model.generate_arrays(STREAM_REQUEST), "use stream"),
        (lambda: model.generate_arrays(replace(CLIP_REQUEST, variations=2)), "remove variations"),
    ):
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.slow
def test_arrays_are_what_the_mp4_holds(model, tmp_path):
    gradient = np.linspace((0, 255, 40), (255, 0, 200), 96).astype(np.uint8)
    source = np.broadcast_to(gradient, (56, 64, 96, 3))
    music = make_tone(5, 440, 0.5)
    request = Request("Dusk.", extend=source, steps=1, duration=2, seed=1, output_duration=4, music=music)
    frames, audio, report = model.generate_arrays(request)
    assert (frames.shape, frames.dtype) == ((96, 64, 96, 3), np.uint8)
    assert (audio.shape, audio.dtype) == ((2, 128_000), np.float32)
    assert np.abs(frames[:30].astype(int) - source[:30]).max() <= 6
    assert isinstance(report, h3_core.Report)
    assert (report.frames, report.seed) == (model.generate(request, tmp_path / "clip.mp4").frames, 1)
    decoded = decode_frames_with_ffmpeg(tmp_path / "clip.mp4", 96, 64)
    assert np.corrcoef(frames[60:].ravel(), np.asarray(decoded)[60:].ravel())[0, 1] > 0.9
    assert np.abs(audio[:, 16_000:32_000]).max() > 0.05  # the source is silent, so this is the music


def test_opened_animation_is_rejected(tmp_path):
    first, second = (Image.new("RGB", (64, 64), color) for color in ("red", "blue"))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    with Image.open(tmp_path / "a.gif") as image, pytest.raises(InputError, match="several frames"):
        validate_request(Request("A fox.", first_frame=image))
