"""A sample of `python -m h3_miniature score`, on the trained miniature in the package.

The cases are seeded, and their margins exceed the effect of rounding or of another video encoder.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import h3_core
from h3_engine.media.probe import probe_media
from h3_engine.media.video import read_frames
from h3_engine.model import transformer
from h3_engine.weights.miniature import TRAINED_DIRECTORY
from h3_miniature import detectors, scenes, scoring
from h3_miniature.scene_files import read_clip, write_scene
from h3_studio.ui.examples import get_example_names, get_example_prompt
from tests.support.checkpoints import load_reference_pipeline

pytestmark = pytest.mark.slow
STEPS = 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return h3_core.load(h3_core.Settings("miniature", "fp32", "cpu", tmp_path_factory.mktemp("cache")), compiled=False)


def assert_all_pass(scores):
    assert scores
    assert [metric for metric, results in scores.items() if not all(results)] == []


def test_checkpoint_is_under_15_mb():
    assert 1e6 < sum(path.stat().st_size for path in TRAINED_DIRECTORY.rglob("*")) < 15e6


def test_preset_of_the_released_model_is_rejected_without_a_download(model):
    with pytest.raises(h3_core.InputError, match="does not fit the miniature"):
        model.plan(h3_core.Request("A red ball.", preset="draft"))


def test_upscaled_clip_shows_the_same_scene(model, tmp_path):
    request = h3_core.Request("A red ball bounces to the left.", duration=2, preset="turbo", seed=1)
    model.generate(request, tmp_path / "small.mp4")
    model.generate(replace(request, upscale=True), tmp_path / "large.mp4")
    small, large = (
        read_frames(probe_media(tmp_path / name), 0, 56, (96, 64))[0] / 255 for name in ("small.mp4", "large.mp4")
    )
    assert probe_media(tmp_path / "large.mp4").size == (192, 128)
    assert np.linalg.norm(large - small) < 0.35 * np.linalg.norm(small)


def test_ui_examples_match_their_prompts(model, tmp_path):
    subjects = [("red", "ball", "right"), ("cyan", "square", "left"), ("yellow", "ball", "spot")]
    for name, subject in zip(get_example_names("miniature"), subjects, strict=True):
        report = model.generate(h3_core.Request(get_example_prompt(name), seed=0, steps=STEPS), tmp_path / "clip.mp4")
        frames, audio = read_clip(tmp_path / "clip.mp4")
        assert detectors.detect_subject(frames) == subject
        assert all(detectors.match_onsets(frames, audio))
        assert "not MiniMax-H3" in report.warnings[0]


@pytest.mark.parametrize("check_name", ["text", "keyframes", "reference", "soundtrack", "retake"])
def test_task_passes_its_check(model, check_name):
    assert_all_pass(scoring.score_model(model, check_name, 1, steps=STEPS))


def test_extension_continues_the_input_video(model, tmp_path):
    scene = scenes.Scene(scenes.Subject("green", "square", "left"), 20, 54)  # at the apex, and slowest, at the join
    request = h3_core.Request("A green square hops left.", extend=write_scene(scene, 56, tmp_path / "input.mp4"))
    model.generate(replace(request, duration=2, seed=0, steps=STEPS), tmp_path / "clip.mp4")
    frames, _ = read_clip(tmp_path / "clip.mp4")
    assert detectors.is_smooth_at(frames, 56)
    assert detectors.detect_subject(frames[56:]) == ("green", "square", "left")
    assert detectors.matches_image(frames[73], scenes.render_frames(scene, np.array([73]))[0])  # one bounce later


def test_turbo_preset_follows_the_prompt_in_four_steps(model):
    assert model.plan(h3_core.Request("A red ball.", preset="turbo")).sampling.steps == 4
    scores = scoring.score_model(model, "text", 2, preset="turbo")
    assert scores["color"] == scores["direction"] == [True, True]


def test_stream_keeps_its_subject(model, tmp_path):
    with model.stream(h3_core.StreamRequest("A green square hops to the left.", seed=0), tmp_path / "clip.mp4") as live:
        list(live)
    assert live.report.loras[0]["name"] == "stream.safetensors"
    halves = np.array_split(read_clip(tmp_path / "clip.mp4")[0], 2)
    assert set(map(detectors.detect_subject, halves)) == {("green", "square", "left")}


@pytest.mark.parametrize("scheduled", [(), (h3_core.PromptChange(1.4, "A red box."),)])
def test_prompt_change_warning_appears_once(model, tmp_path, scheduled):
    request = h3_core.StreamRequest("A red ball.", duration=2, prompt_changes=scheduled)
    with model.stream(request, tmp_path / "clip.mp4") as live:
        live.change_prompt("A blue ball.")
        list(live)
    assert live.report.warnings.count("The causal LoRA was not trained for a change of prompt.") == 1


def test_int8_follows_the_prompt(model):
    progress_lines = []
    int8_model = h3_core.load(replace(model.settings, quant="int8"), compiled=False, progress=progress_lines.append)
    last_line = re.match(r"Converted (\d+) of \1\b", progress_lines[-1])
    assert last_line
    assert len(progress_lines) < int(last_line[1]) / 4  # not one line per file
    assert_all_pass(scoring.score_model(int8_model, "text", 1, steps=STEPS, duration=2))


def test_sparse_attention_follows_the_prompt(model, monkeypatch):
    calls, make_metadata = [], transformer.make_attention_metadata
    monkeypatch.setattr(
        transformer, "make_attention_metadata", lambda *call: calls.append(call) or make_metadata(*call)
    )
    assert_all_pass(scoring.score_sparse(model.settings, 1, steps=6))
    assert min(keep_ratio for _, _, keep_ratio, _ in calls) < 1


def test_diffusers_pipeline_follows_the_prompt(model):
    arguments = {"height": 64, "width": 96, "num_frames": 124, "num_inference_steps": STEPS + 1}
    pipeline, generator = load_reference_pipeline(model.checkpoint.directory), torch.Generator().manual_seed(0)
    state = pipeline(prompt="A blue square hops to the right.", generator=generator, output_type="pt", **arguments)
    frames = (state.get("videos")[0].permute(0, 2, 3, 1) * 255).byte().numpy()
    assert detectors.detect_subject(frames) == ("blue", "square", "right")
    assert all(detectors.match_onsets(frames, state.get("audio")[0].numpy()))
