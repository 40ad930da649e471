"""Invalid requests get an InputError that names the cause, before anything is decoded in vain."""

import math
import subprocess
import sys

import pytest

from h3_engine.errors import InputError
from h3_engine.planning import input_reader
from h3_engine.planning.preflight import check_request_headers
from h3_engine.schema.request import Keyframe, Reference, Request
from tests.support.cache import REPO_ROOT
from tests.support.measures import measure_cpu_seconds
from tests.support.media_files import write_video

SOURCE = {"source": "clip.mp4"}
INVALID_VALUES = {
    "prompt": [None, 7, ["a"], "", " \n\t", "\u200b", "a" * 32_001, "\ud800", "a <|image_pad|>", "<|video_pad|>"],
    "duration": [None, "5", True, math.nan, math.inf, -5, 0, 1.9, 301, 10**400],
    "seed": ["7", True, -2, 1.5, math.nan, math.inf, 2**64, 10**5000],
    "canvas": ["", "wide", 960, (960, 544, 3), "0x0", "-32x32", "31x32", "99999x99999", "4096x32", "9" * 5000 + "x1"],
    "ref_size": [None, "max", ["match"]],
    "first_frame": ["", 3, b"wide.png", {"path": "wide.png"}, "a\0b"],
    "references": [None, "wide.png", 3],
}


@pytest.mark.parametrize(
    ("field", "index"), [(field, index) for field, values in INVALID_VALUES.items() for index in range(len(values))]
)
def test_invalid_field_is_named_in_one_sentence(plan_clip, field, index):
    with pytest.raises(InputError, match=rf"^{field} [^\n]{{4,110}}; [^\n]{{5,80}}\.$"):
        plan_clip(**{field: INVALID_VALUES[field][index]})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"references": [None]}, "reference 1 is missing"),
        ({"references": ["small.png", Reference("clip.mp4", math.nan)]}, "The start of reference 2 is nan"),
        ({"references": [Reference("clip.mp4", -1)]}, "The start of reference 1 is -1"),
        ({"references": [Reference("clip.mp4", sound="no")]}, "The sound switch of reference 1"),
        ({"references": [Reference("clip.mp4", 3)]}, "clip.mp4 ends at 2.00 s, before its start"),
        ({"references": [Reference("clip.mp4", 1.5)]}, "clip.mp4 has 0.50 s left after its start"),
        ({"references": [Reference("small.png", 1)]}, "small.png is an image, which has no start time"),
        (
            {"references": ["small.png", Reference("voice.wav", sound=False)]},
            "voice.wav is an audio file with its sound",
        ),
        ({"references": ["small.png"] * 10}, "10 image references; keep at most 9"),
        ({"references": ["clip.mp4"] * 4}, "4 video references; keep at most 3"),
        ({"references": ["small.png"] + ["voice.wav"] * 4}, "4 audio references; keep at most 3"),
        ({"references": ["missing.png"] * 13}, "13 references; keep at most 12"),
        ({"references": ["voice.wav"]}, "voice.wav is an audio file, which cannot be a reference alone"),
        ({"references": ["short.mp4"]}, "short.mp4 lasts 0.50 s, too short"),
        ({"references": ["small.png", "short.wav"]}, "short.wav lasts 0.10 s, too short"),
        ({"references": ["icon.png"]}, "icon.png is only 20x20"),
        ({"references": ["strip.png"]}, "strip.png is 1000x100; crop it"),
        ({"first_frame": "clip.mp4"}, "clip.mp4 is a video, and a keyframe must be an image"),
        ({"last_frame": "some/directory/missing.png"}, "^missing.png was not found"),
        ({"keyframes": "image.png"}, "keyframes is 'image.png'; give a list"),
        ({"keyframes": [(1, "image.png")]}, "keyframe 1 is"),
        ({"keyframes": [Keyframe(float("nan"), "image.png")]}, "The time of keyframe 1 is nan"),
        ({"keyframes": [Keyframe(6, "image.png")]}, "the clip ends at 5.17 s"),
        ({"keyframes": [Keyframe(1, "clip.mp4")]}, "a keyframe must be an image"),
        ({"keyframes": [Keyframe(0, "image.png")], "first_frame": "image.png"}, "fall on the same frame"),
        ({"keyframes": [Keyframe(0, "image.png")] * 33}, "at most 32"),
        ({"soundtrack": "image.png"}, "has no audio"),
        ({"soundtrack": "short.mp4"}, "has no audio"),
        ({"soundtrack": "short.wav"}, "gives 0.10 s of audio"),
        ({"soundtrack": ""}, "give the path of a file"),
        ({"extend": "missing.mp4"}, "was not found"),
        ({"extend": "song.wav"}, "is an audio file, and extend takes a video"),
        ({"extend": "short.mp4"}, "lasts 0.50 s"),
        ({"extend": "400s.mp4"}, "longer than 300 s"),
        ({"extend": "clip.mp4", "duration": 300, "window_prompts": ["On."]}, "over the limit of 300 s"),
        ({"extend": "valid.latents", "canvas": "128x64"}, "The latents are 64x32"),
        ({"extend": "untagged.latents"}, "does not hold saved latents"),
        ({"extend": "newer.latents"}, "another version"),
        ({"extend": "mismatched.latents"}, "not of a clip"),
        ({"extend": "float16.latents"}, "not of a clip"),
        ({"extend": "nan.latents"}, "damaged"),
        ({"extend": "truncated.latents"}, "damaged"),
        (SOURCE, "nothing to change"),
        ({"strength": 0.5}, "strength needs a video"),
        ({"source": "image.png", "strength": 1}, "is an image, and source takes a video"),
        ({"source": "16s.mp4", "new_sound": True}, "too long to change at once"),
        ({"source": "16s.mp4", "retake": (0, 14)}, "a retake of at most 13 s"),
        (SOURCE | {"strength": 0}, "from 0.05 to 1"),
        (SOURCE | {"new_sound": "yes"}, "true or false"),
        (SOURCE | {"retake": (1,)}, "two times"),
        (SOURCE | {"retake": (1, 1)}, "an end after its start"),
        (SOURCE | {"retake": (2, 3)}, "the source ends at 2.00 s"),
        (SOURCE | {"mask": "black.png"}, "has no white"),
        (SOURCE | {"mask": "square.png"}, "the source's aspect ratio"),
        (SOURCE | {"mask": "clip.mp4"}, "not an image"),
        (SOURCE | {"strength": 1, "canvas": "4096x4096"}, "over the limit of 262,144"),
        ({"duration": 302, "window_prompts": ["On."]}, "from 2 to 300"),
        ({"duration": 2, "window_prompts": ["On."]}, "too short for 2 windows"),
        ({"window_prompts": "On."}, "give a list"),
        ({"window_prompts": [" "]}, "window prompt 1 is blank"),
        ({"window_prompts": ["<|image_pad|>"]}, "reserved"),
        ({"variations": 9}, "from 1 to 8"),
        ({"variations": 2, "seed": 2**64 - 1}, "no room"),
    ],
)
def test_invalid_request_is_rejected(plan_clip, fields, message):
    with pytest.raises(InputError, match=message):
        plan_clip(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"soundtrack": "image.png"},
        {"extend": "song.wav"},
        SOURCE | {"mask": "square.png"},
        {"references": ["strip.png"]},
        {"variations": 2, "seed": 2**64 - 1},
    ],
)
def test_preflight_and_planner_raise_same_error(plan_clip, fields):
    with pytest.raises(InputError) as planner_error:
        plan_clip(**fields)
    with pytest.raises(InputError) as preflight_error:
        check_request_headers(Request("A fox.", **fields))
    assert str(preflight_error.value) == str(planner_error.value)


@pytest.mark.slow
def test_preflight_does_not_import_torch():
    code = "import sys, h3_engine.planning.preflight; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=REPO_ROOT).returncode == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"canvas": "4096x4096"},
        {"canvas": "1344x768", "duration": 15, "references": ["long.mkv"] * 3, "ref_size": "full"},
        {"canvas": "1536x864", "duration": 15, "references": ["small.png"] * 9, "ref_size": "full"},
    ],
)
def test_long_sequence_is_rejected_before_decoding(plan_clip, monkeypatch, fields):
    for name in ("read_image", "read_frames", "read_audio"):
        monkeypatch.setattr(input_reader, name, lambda *_: pytest.fail("a file was decoded"))
    plan_clip()  # the first call of a process imports and loads the tokenizer

    def assert_rejected():
        with pytest.raises(InputError, match="over the limit of 262,144"):
            plan_clip(**fields)

    assert measure_cpu_seconds(assert_rejected) < 1


def test_seq_len_limit_includes_prompt(plan_clip):
    assert plan_clip("a", canvas="2144x1152", duration=15).seq_len > 259_000
    with pytest.raises(InputError, match="over the limit of 262,144"):
        plan_clip("a " * 3000, canvas="2144x1152", duration=15)


@pytest.mark.parametrize(("field", "other_fields"), [("source", {"new_sound": True}), ("extend", {"duration": 15})])
def test_long_video_is_rejected_before_counting_frames(plan_clip, tmp_path, monkeypatch, field, other_fields):
    monkeypatch.setattr(input_reader, "count_frames", lambda *_: pytest.fail("the video was decoded"))
    path = write_video(tmp_path / "long.mkv", times=[0, 1, 295])
    with pytest.raises(InputError, match=r"^long\.mkv .*(too long|past the limit)"):
        plan_clip(**{field: path}, **other_fields)
