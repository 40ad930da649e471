from dataclasses import astuple

import numpy as np
import pytest

from h3_miniature import detectors, scenes
from h3_miniature.scene_files import read_clip, write_scene
from tests.support.miniature import sample_scenes

SCENE = sample_scenes()[0]
FRAMES, AUDIO = scenes.render_frames(SCENE, np.arange(90)), scenes.render_audio(SCENE, 90)


@pytest.mark.slow
def test_every_subject_is_detected():
    for scene in sample_scenes():
        frames = scenes.render_frames(scene, np.arange(56))
        matches = detectors.match_onsets(frames, scenes.render_audio(scene, 56))
        assert detectors.detect_subject(frames) == astuple(scene.subject)
        assert all(matches)
        assert len(matches) >= 2


def test_subject_is_detected_in_an_mp4(tmp_path):
    scene = sample_scenes()[10]
    frames, audio = read_clip(write_scene(scene, 56, tmp_path / "clip.mp4"))
    assert detectors.detect_subject(frames) == astuple(scene.subject)
    assert all(detectors.match_onsets(frames, audio))


def test_noise_has_no_color_or_shape():
    noise = np.random.default_rng(0).integers(0, 256, (56, scenes.HEIGHT, scenes.WIDTH, 3), np.uint8)
    assert detectors.detect_subject(noise)[:2] == (None, None)


def test_black_frames_have_no_subject_or_onsets():
    black = np.zeros_like(FRAMES[:56])
    assert detectors.detect_subject(black) == (None, None, None)
    assert detectors.match_onsets(black, np.zeros((2, 80_000))) == [False]


def test_late_missing_or_extra_tones_do_not_match():
    assert not any(detectors.match_onsets(FRAMES, np.roll(AUDIO, 5333, 1)))  # four frames
    assert not any(detectors.match_onsets(FRAMES, AUDIO * 0))
    assert not all(detectors.match_onsets(FRAMES, AUDIO + np.roll(AUDIO, 11_333, 1)))


def test_image_match_needs_the_same_position_and_color():
    assert detectors.matches_image(FRAMES[9], FRAMES[9])
    assert not detectors.matches_image(FRAMES[9], FRAMES[12])
    assert not detectors.matches_image(FRAMES[9], FRAMES[9, ..., ::-1])


def test_cut_is_not_smooth():
    assert detectors.is_smooth_at(FRAMES, 40)
    assert not detectors.is_smooth_at(np.delete(FRAMES, range(40, 48), 0), 40)
