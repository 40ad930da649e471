"""What is written from a plan: the files of --save-inputs, and the mp4's settings tag."""

import json
import wave

import numpy as np
import pytest
from PIL import Image

from h3_engine.errors import InputError
from h3_engine.media.mp4 import Mp4Writer, read_settings
from h3_engine.media.mp4_metadata import make_clip_settings
from h3_engine.output.input_dump import save_inputs
from h3_engine.schema.request import Keyframe, Lora, Reference
from tests.support.media_files import write_image


def test_saved_references_equal_plan_arrays(plan_clip, tmp_path):
    plan = plan_clip(references=["small.png", "clip.mp4", "voice.wav"])
    image, video, audio = plan.tasks[0].references
    paths = save_inputs(plan, tmp_path / "new" / "inputs")
    frame_names = [f"ref2-{index:04d}.png" for index in range(48)]
    assert [path.name for path in paths] == ["ref1.png", *frame_names, "ref2.wav", "ref3.wav"]
    assert np.array_equal(Image.open(paths[0]), image.frames[0])
    assert np.array_equal(Image.open(paths[48]), video.frames[47])
    with wave.open(str(paths[-1])) as file:
        assert (file.getnchannels(), file.getframerate()) == (2, 32_000)
        waveform = np.frombuffer(file.readframes(-1), "<i2").reshape(-1, 2).T / 32768
    np.testing.assert_allclose(waveform, audio.waveform, atol=2**-16)


def test_saved_inputs_of_edit(plan_clip, tmp_path):
    plan = plan_clip(source="clip.mp4", mask="white.png", keyframes=[Keyframe(1, "image.png")])
    names = [path.name for path in save_inputs(plan, tmp_path)]
    assert names == ["keyframe1.png", *(f"source-{index:04d}.png" for index in range(56)), "mask.png", "sound1.wav"]
    assert np.array_equal(Image.open(tmp_path / "source-0055.png"), plan.tasks[0].source_video.frames[47])
    with wave.open(str(tmp_path / "sound1.wav")) as file:
        assert file.getnframes() == 93 * 800


def test_saved_inputs_of_extension(plan_clip, tmp_path):
    names = [path.name for path in save_inputs(plan_clip(extend="clip.mp4"), tmp_path)]
    assert names == [*(f"extend-{index:04d}.png" for index in range(22)), "extend.wav"]


def test_save_inputs_rejects_directory_of_other_request(plan_clip, tmp_path):
    save_inputs(plan_clip(extend="clip.mp4"), tmp_path)
    with pytest.raises(InputError, match="already holds"):
        save_inputs(plan_clip(source="clip.mp4", mask="white.png"), tmp_path)


def test_save_inputs_overwrites_no_file(plan_clip, tmp_path):
    path = write_image(tmp_path / "last-frame.png")
    content = path.read_bytes()
    plan = plan_clip(last_frame=path)
    with pytest.raises(InputError, match=r"already holds last-frame\.png"):
        save_inputs(plan, tmp_path)
    assert path.read_bytes() == content
    assert save_inputs(plan, tmp_path / "inputs") == [tmp_path / "inputs" / "last-frame.png"]


def build_mp4_settings(plan):
    output, sampling = plan.output, plan.sampling
    return make_clip_settings(plan.request, (output.width, output.height), output.seed, sampling.preset, sampling.steps)


@pytest.fixture
def round_trip(tmp_path):
    def round_trip(mp4_settings):
        with Mp4Writer(tmp_path / "a.mp4", 32, 32, 1, mp4_settings) as writer:
            writer.add_audio(np.zeros((2, 1), np.float32))
            writer.add_frames(np.zeros((1, 48, 32), np.uint8))
        return read_settings(tmp_path / "a.mp4")

    return round_trip


@pytest.fixture
def edit_settings(plan_clip, planning_inputs):
    keyframes = [Keyframe(1, planning_inputs / "image.png")]
    return build_mp4_settings(plan_clip(source=planning_inputs / "clip.mp4", retake=(0, 1.5), keyframes=keyframes))


def test_mp4_settings_reproduce_plan(plan_clip, planning_inputs, round_trip):
    directory = planning_inputs
    loras = (Lora(directory / "style.safetensors", 0.5), Lora(f"../{directory.name}/clip.mp4"), Lora("owner/repo"))
    plan = plan_clip(
        references=[Reference(directory / "long.mkv", 1, False)],
        canvas="70x60",
        duration=2,
        loras=loras,
        embed_prompt=True,
    )
    restored = round_trip(build_mp4_settings(plan))
    assert restored == build_mp4_settings(plan)
    assert directory.name not in json.dumps(restored)
    assert [lora["name"] for lora in restored["loras"]] == ["(file)", "(file)", "owner/repo"]

    references = [Reference(directory / "long.mkv", entry["start"], entry["sound"]) for entry in restored["references"]]
    replanned = plan_clip(
        references=references, **{key: restored[key] for key in ("prompt", "canvas", "duration", "seed")}
    )
    output = replanned.output
    assert (output.seed, replanned.seq_len, output.width, output.num_frames) == (plan.output.seed, plan.seq_len, 64, 56)


def test_mp4_settings_of_edit_name_no_directory(edit_settings, planning_inputs, round_trip):
    assert round_trip(edit_settings) == edit_settings
    assert planning_inputs.name not in json.dumps(edit_settings)
    assert edit_settings["retake"] == [0, 1.5]
    assert edit_settings["keyframes"] == [{"seconds": 1, "name": "(file)"}]
    assert round_trip(edit_settings | {"source": "/a/b.mp4"})["source"] == "b.mp4"


@pytest.mark.parametrize(
    "change", [{"retake": "all"}, {"keyframes": [3]}, {"keyframes": "a"}, {"source": 1}, {"window_prompts": [0]}]
)
def test_corrupt_mp4_settings_are_rejected(edit_settings, round_trip, change):
    with pytest.raises(InputError, match="damaged settings"):
        round_trip(edit_settings | {"prompt": "A fox."} | change)


@pytest.mark.parametrize(
    "fields", [{"duration": 100, "window_prompts": ("On.",)}, {"duration": 2, "extend": "clip.mp4"}]
)
def test_stored_duration_gives_same_frame_count(plan_clip, round_trip, fields):
    plan = plan_clip(**fields)
    duration = round_trip(build_mp4_settings(plan))["duration"]
    assert plan_clip(**fields | {"duration": duration}).output.num_frames == plan.output.num_frames
