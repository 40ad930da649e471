from dataclasses import replace

import pytest

import h3_core
from h3_core import InputError, Keyframe, Request, Shot
from h3_engine import prompting
from h3_engine.planning.planner import summarize_request
from h3_engine.schema.resolution import parse_canvas


@pytest.fixture
def plan_film(checkpoint, settings, planning_inputs, monkeypatch):
    """Plan Request(**fields) with the canvases of a full-size checkpoint."""
    monkeypatch.chdir(planning_inputs)
    return lambda planner=h3_core.plan, **fields: planner(
        Request(**{"prompt": "A fox."} | fields), replace(checkpoint, kind="custom"), settings
    )


@pytest.mark.parametrize(
    ("fields", "generated_size", "delivered_size"),
    [
        ({"canvas": "16:9"}, (960, 544), (960, 544)),
        ({"canvas": "9:16"}, (544, 960), (544, 960)),
        ({"canvas": "2.39:1"}, (1120, 480), (1120, 480)),
        ({"canvas": "1080p"}, (1920, 1088), (1920, 1080)),
        ({"canvas": "9:16 720p"}, (736, 1280), (720, 1280)),
        ({"canvas": "1920x1080"}, (1920, 1088), (1920, 1088)),
        ({"output_size": "1920x1080"}, (960, 544), (1920, 1080)),
        ({"output_size": "1080p 9:16", "first_frame": "wide.png"}, (544, 960), (1080, 1920)),
        ({"output_size": "480p", "canvas": "720p"}, (1280, 736), (854, 480)),
    ],
)
def test_sizes(plan_film, fields, generated_size, delivered_size):
    output = plan_film(summarize_request, **fields).output
    assert ((output.width, output.height), output.delivered_size) == (generated_size, delivered_size)


def test_rounded_named_canvas_warns_unless_it_is_cropped(plan_film):
    assert "became 1280x736" in parse_canvas("720p")[1][0]
    assert plan_film(summarize_request, canvas="720p").warnings == ()


@pytest.mark.parametrize("canvas", ["5:1", "0:9", "16:", "1080", "1080p wide", "16:9 1080p 9:16", "4320p"])
def test_invalid_canvas_name_is_rejected(canvas):
    with pytest.raises(InputError, match=r"^canvas is"):
        parse_canvas(canvas)


@pytest.mark.parametrize(
    ("fields", "num_generated", "num_delivered", "num_windows"),
    [
        ({"duration": 40}, 974, 974, 4),
        ({"output_duration": 30}, 736, 720, 3),
        ({"output_duration": 1}, 56, 24, 1),
        ({"duration": 8, "output_duration": 3}, 192, 72, 1),
        ({"duration": 2, "output_duration": 3}, 73, 72, 1),
        ({"extend": "clip.mp4", "output_duration": 10}, 252, 240, 1),
        ({"source": "clip.mp4", "strength": 0.5, "output_duration": 1.5}, 48, 36, 1),
    ],
)
def test_lengths(plan_film, fields, num_generated, num_delivered, num_windows):
    plan = plan_film(canvas="64x32", **fields)
    assert (plan.output.num_frames, plan.output.num_delivered_frames) == (num_generated, num_delivered)
    assert (len(plan.tasks), plan.latents_hold_clip) == (num_windows, "output_duration" not in fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"extend": "clip.mp4", "output_duration": 2}, "give the length of the whole result"),
        ({"source": "clip.mp4", "strength": 0.5, "output_duration": 3}, "source lasts 2.00 s"),
        ({"output_duration": 2, "keyframes": [Keyframe(2.2, "image.png")]}, "ends at 2.00 s"),
        ({"music": "image.png"}, "has no audio"),
        ({"music": "song.wav", "music_start": 4}, "after music_start"),
        ({"soundtrack": "song.wav", "soundtrack_start": 4}, "earlier soundtrack_start"),
        ({"storyboard": [Shot("A."), Shot("B.", last_frame="song.wav")]}, "^Shot 2: song.wav"),
    ],
)
def test_invalid_request_is_rejected(plan_film, fields, message):
    with pytest.raises(InputError, match=message):
        plan_film(canvas="64x32", **fields)


def test_last_frame_is_the_last_delivered_frame(plan_film):
    (task,) = plan_film(canvas="64x32", output_duration=5, last_frame="image.png").tasks
    assert [(keyframe.frame_index, keyframe.anchor) for keyframe in task.keyframes] == [(119, None)]


@pytest.mark.parametrize("prompt", ['She says "Hello."', "(S1) says: <d>[English] Hello.</d>"])
def test_dialogue_with_soundtrack_points_to_music(plan_film, prompt):
    def has_warning(**fields):
        return any("--music" in warning for warning in plan_film(canvas="64x32", **fields).warnings)

    assert has_warning(prompt=prompt, soundtrack="song.wav")
    assert has_warning(storyboard=[Shot(prompt)], soundtrack="song.wav")
    assert not has_warning(prompt=prompt, music="song.wav")
    assert not has_warning(soundtrack="song.wav")


def test_long_chain_of_shots_does_not_drift(plan_film):
    shots = [Shot("A.", 2), *[Shot("B.", 2, transition="continue")] * 18, Shot("C.", 20)]
    plan = plan_film(summarize_request, canvas="64x32", storyboard=shots)
    assert sum(shot.num_frames for shot in plan.shots) == plan.output.num_frames == 58 * 24
    assert all(-5 <= shot.start_frame - 48 * index < 12 for index, shot in enumerate(plan.shots))
    assert len(plan.shots[-1].task_range) == 2


def test_shots_share_canvas_and_decoded_references(plan_film):
    plan = plan_film(references=["image.png"], storyboard=[Shot("A."), Shot("B.", first_frame="tall.png")])
    first, second = plan.tasks
    assert (first.width, first.height) == (second.width, second.height) == (640, 832)
    assert first.references[0] is second.references[0]
    assert first.prompt_inputs.vision_inputs is second.prompt_inputs.vision_inputs


def test_rewrite_covers_every_shot(plan_film, settings):
    shots = [Shot('Ana says "Taste it."', first_frame="image.png"), Shot("A wide view.")]
    request = prompting.rewrite(plan_film(prompt="A kitchen.", canvas="64x32", storyboard=shots), settings).request
    first, second = (shot.prompt for shot in request.storyboard)
    assert first.startswith("For the target video")
    assert "<d>[English] Taste it.</d>" in first
    assert (request.prompt, second.count("A kitchen."), "Picture" in second) == ("", 1, False)
    assert prompting.prompt_notes(plan_film(**vars(request))) == ()


def test_shot_overrides_step_cache(plan_film):
    shots = [Shot("A."), Shot("B.", step_cache=False)]
    plan = plan_film(summarize_request, canvas="64x32", preset="quality", step_cache=True, storyboard=shots)
    assert [workload.sampling.computed_steps is None for workload in plan.workloads] == [False, True]
