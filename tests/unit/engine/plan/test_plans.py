from collections import Counter

import pytest

from h3_engine.schema.request import Keyframe


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"first_frame": "image.png", "keyframes": [Keyframe(1, "image.png")], "variations": 2},
            {"The first frame": 1, "Keyframe 1": 1},
        ),
        (
            {
                "references": ["image.png", "clip.mp4", "voice.wav"],
                "last_frame": "image.png",
                "window_prompts": ["On."],
            },
            {"Reference 1": 1, "Reference 2": 3, "The last frame": 1},
        ),
        ({"extend": "clip.mp4"}, {"The video to extend": 2 + 3}),  # the overlap, then the whole file
        ({"source": "clip.mp4", "mask": "white.png"}, {"The mask": 1, "The source": 4 + 3}),
    ],
)
def test_iter_images_covers_each_input_once(plan_clip, fields, expected):
    assert Counter(label for label, _ in plan_clip(**fields).iter_images(stride=24)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, True),
        ({"extend": "valid.latents"}, True),
        ({"extend": "clip.mp4"}, False),
        ({"soundtrack": "song.wav"}, False),
    ],
)
def test_latents_hold_clip(plan_clip, fields, expected):
    assert plan_clip(**fields).latents_hold_clip is expected
