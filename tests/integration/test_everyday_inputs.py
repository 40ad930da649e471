"""Files and values as other tools produce them give the result that their users intend."""

import struct
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from PIL import Image

from h3_engine.errors import InputError
from h3_engine.media.audio import read_audio
from h3_engine.media.image import read_image
from h3_engine.media.mask import read_mask
from h3_engine.media.mp4 import Mp4Writer, read_settings
from h3_engine.media.probe import probe_keyframe, probe_media
from h3_engine.media.video import read_frames
from h3_engine.prompting import rewrite
from h3_engine.prompting.dialogue import find_untagged_speech, tag_speech
from h3_engine.schema.constraints import validate_request
from h3_engine.schema.request import Request, Shot, StreamRequest
from h3_engine.schema.shots import get_shot_requests
from tests.support.media_files import (
    make_indexed_frame,
    read_frame_indices,
    run_ffmpeg,
    set_display_matrix,
    write_audio,
    write_image,
    write_video,
)

REQUEST = Request("A kite.", canvas="64x32", duration=2, steps=1, seed=1)


def read_region(path):
    return read_mask(probe_media(path), (96, 64)).max(axis=2) > 127


def make_top_left_region():
    region = np.zeros((64, 96), bool)
    region[:32, :32] = True
    return region


def test_erased_mask_selects_hole(shared_data):
    assert np.array_equal(read_region(shared_data / "inputs" / "erased-mask.png"), make_top_left_region())


@pytest.mark.parametrize("invert", [False, True])
def test_erased_photo_selects_transparent_pixels(tmp_path, invert):
    region = make_top_left_region() ^ invert
    pixels = np.random.default_rng(0).integers(0, 256, (64, 96, 4), np.uint8)
    pixels[..., 3] = np.where(region, 0, 255)
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    assert np.array_equal(read_region(tmp_path / "mask.png"), region)


@pytest.mark.parametrize(("color", "invert"), [((255, 255, 255), True), ((255, 0, 0), True), ((240, 150, 40), False)])
def test_paint_on_transparent_layer_selects_paint(tmp_path, color, invert):
    region = make_top_left_region() ^ invert
    Image.fromarray(np.where(region[..., None], (*color, 255), 0).astype(np.uint8)).save(tmp_path / "mask.png")
    assert np.array_equal(read_region(tmp_path / "mask.png"), region)


def test_streamed_speech_is_read_completely(shared_data):
    info = probe_media(shared_data / "inputs" / "streamed-speech.wav")
    assert info.duration == pytest.approx(3, abs=0.01)
    assert read_audio(info, 0, 10**6)[0].shape == (2, 96_000)


@pytest.mark.parametrize("placeholder", [0, 2**30, 2 * 10**9, 2**31 - 1, 2**32 - 37])
def test_wav_with_placeholder_length_is_read(tmp_path, placeholder):
    content = bytearray(write_audio(tmp_path / "a.wav").read_bytes())
    struct.pack_into("<I", content, 4, placeholder + 36)
    struct.pack_into("<I", content, content.index(b"data") + 4, placeholder)
    (tmp_path / "a.wav").write_bytes(content)
    assert read_audio(probe_media(tmp_path / "a.wav"), 0, 10**6)[0].shape == (2, 64_000)


@pytest.mark.parametrize("name", ["animated.gif", "animated.webp"])
def test_animation_can_be_extended(shared_data, model, name):
    plan = model.plan(replace(REQUEST, extend=shared_data / "inputs" / name))
    assert plan.output.passthrough.num_frames == round(1.92 * 24)


@pytest.fixture(params=["gif", "webp", "png"])
def animation_path(request, tmp_path):
    first, *others = (Image.fromarray(make_indexed_frame(index)) for index in range(8))
    path = tmp_path / f"a.{request.param}"
    first.save(path, save_all=True, append_images=others, duration=250, loop=0)
    return path


def test_animation_is_a_video_with_its_timing(animation_path):
    info = probe_media(animation_path)
    assert (info.kind, info.duration) == ("video", pytest.approx(2))
    assert read_frame_indices(read_frames(info, 0.5, 100, info.size)[0]) == np.repeat(range(2, 8), 6).tolist()


def test_animation_as_keyframe_is_an_image(animation_path):
    assert probe_keyframe(animation_path).kind == "image"


def test_truncated_animation_is_rejected(animation_path):
    content = animation_path.read_bytes()
    animation_path.write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(InputError, match="cut short"):
        probe_media(animation_path)


def test_200_megapixel_photo_is_read(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    info = probe_media(tmp_path / "a.jpg")
    assert info.size == (16320, 12240)
    assert np.unique(read_image(info, (96, 64))).tolist() == [90]


@pytest.mark.parametrize("request_type", [Request, StreamRequest])
def test_seed_minus_one_is_random(request_type):
    assert validate_request(request_type("A kite.", seed=-1)).seed is None


def test_shot_seed_minus_one_is_sampled():
    request = validate_request(Request(storyboard=(Shot("A kite.", seed=-1),) * 8))
    assert len({shot.seed for shot in request.storyboard}) > 1


def test_film_seed_minus_one_is_sampled():
    request = Request(seed=-1, storyboard=(Shot("A kite."),))
    assert len({get_shot_requests(validate_request(request))[0].seed for _ in range(8)}) > 1


def test_largest_torch_seed_is_used_and_stored(model, tmp_path):
    seed = 2**64 - 1
    assert torch.Generator().manual_seed(seed).initial_seed() == seed
    assert model.generate(replace(REQUEST, seed=seed), tmp_path / "a.mp4").seed == seed
    assert read_settings(tmp_path / "a.mp4")["seed"] == seed


def read_video_packets(path):
    with av.open(path) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
        return [bytes(packet) for packet in packets], [float(packet.pts * packet.time_base) for packet in packets]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_new_sound_keeps_video_stream(model, tmp_path, suffix, monkeypatch):
    source = tmp_path / f"source.{suffix}"
    run_ffmpeg("-i", write_video(tmp_path / "a.mp4", seconds=1, fps=60), "-c copy -metadata title=private", source)
    if suffix == "mp4":
        set_display_matrix(source, 0, 1, -1, 0)
    output_path = tmp_path / "out.mp4"
    monkeypatch.setattr(Mp4Writer, "_encode_video", lambda *_: pytest.fail("a frame was encoded"))
    report = model.generate(Request("A kite.", source=source, new_sound=True, steps=1), output_path)
    (packets, times), (expected_packets, expected_times) = map(read_video_packets, (output_path, source))
    assert packets == expected_packets
    assert times == pytest.approx(expected_times, abs=1e-3)
    assert probe_media(output_path).size == probe_media(source).size == (report.width, report.height)
    assert read_audio(probe_media(output_path), 0, 32_000)[0].any()
    assert read_settings(output_path)["new_sound"]
    assert b"private" not in output_path.read_bytes()


def test_frame_rate_conversion_is_reported(model, tmp_path):
    plan = model.plan(replace(REQUEST, extend=write_video(tmp_path / "a.mp4", seconds=1, fps=60)))
    assert "a.mp4 is converted from 60 to 24 frames per second." in plan.warnings


def test_voice_reference_with_first_frame_generates(model, tmp_path):
    inputs = {"first_frame": write_image(tmp_path / "face.png"), "references": (write_audio(tmp_path / "voice.wav"),)}
    assert model.generate(replace(REQUEST, **inputs), tmp_path / "a.mp4").task == "ref2va"


@pytest.mark.parametrize(("fields", "expected"), [({}, 15), ({"duration": 5.0}, 5)])
def test_window_prompts_default_to_five_seconds_each(fields, expected):
    request = validate_request(Request("Dawn.", window_prompts=("Noon.", "Dusk."), **fields))
    assert validate_request(request).duration == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A cook says „Guten Tag.“", "A cook (S1) says: <d>[German] Guten Tag.</d>"),
        ("A cook says « Bonjour. »", "A cook (S1) says: <d>[French] Bonjour.</d>"),
        ("A cook says「おはよう」", "A cook (S1) says: <d>[Japanese] おはよう</d>"),
        (
            'ANA: "Taste it."\nBEN: "Later."',
            "ANA (S1) says: <d>[English] Taste it.</d>\nBEN (S2) says: <d>[English] Later.</d>",
        ),
        ('"Taste it," says Ana. "It is fresh."', "Ana (S1) says: <d>[English] Taste it. It is fresh.</d>"),
        ('"Taste it," Ana says, "now."', "Ana (S1) says: <d>[English] Taste it, now.</d>"),
        (
            '"Taste it," says Ana. "Later," says Ben.',
            "Ana (S1) says: <d>[English] Taste it.</d> Ben (S2) says: <d>[English] Later.</d>",
        ),
        ('a robot that says "Hello"', "a robot that (S1) says: <d>[English] Hello</d>"),
    ],
)
def test_speech_is_tagged(text, expected):
    assert find_untagged_speech(text)
    assert tag_speech(text) == expected


@pytest.mark.parametrize("text", ['a can that says "COLA"', 'Title: "The End"'])
def test_visible_text_is_not_tagged(text):
    assert tag_speech(text) == text


def test_speaker_ids_are_shared_by_windows(model):
    prompts = ('Ben smiles and says "Now."', 'A cook says "Hot."', 'A cook says "Hot."')
    request = Request('Ana says "Taste it." Ben says "Later."', window_prompts=prompts, canvas="64x32")
    rewritten = rewrite(model.plan(request), model.settings).window_prompts
    assert [f"(S{number})" in prompt for number, prompt in zip((2, 3, 3), rewritten, strict=True)] == [True] * 3


def test_speaker_ids_are_shared_by_shots(model):
    shots = (Shot('Ana says "Taste it." Ben says "Later."'), Shot('Ben says "Now."'))
    assert "Ben (S2)" in rewrite(model.plan(Request(storyboard=shots, canvas="64x32")), model.settings).shot_prompts[1]
