"""A summary from headers equals the plan from decoded files."""

import pytest

from h3_engine.errors import InputError
from h3_engine.plan.plans import Plan
from h3_engine.planning import input_reader
from h3_engine.planning.planner import plan_request, summarize_request
from h3_engine.schema.request import Keyframe, PromptChange, Reference, Request, StreamRequest
from tests.support.measures import measure_peak_bytes


@pytest.fixture(autouse=True)
def enter_input_directory(planning_inputs, monkeypatch):
    monkeypatch.chdir(planning_inputs)


@pytest.mark.parametrize(
    "request_",
    [
        Request("A fox.", variations=2),
        Request("A fox.", first_frame="tall.png", last_frame="image.png", keyframes=(Keyframe(1, "small.png"),)),
        Request("A fox.", references=("small.png", "silent.mp4", "voice.wav", Reference("long.mkv", 1, False))),
        Request("A fox.", duration=20, window_prompts=("On.",), soundtrack="song.wav", last_frame="image.png"),
        Request("A fox.", extend="clip.mp4"),
        Request("A fox.", extend="valid.latents"),
        Request("A fox.", source="clip.mp4", mask="white.png"),
        Request("A fox.", source="16s.mp4", retake=(6, 7)),
        StreamRequest("A fox.", opening="clip.mp4", prompt_changes=(PromptChange(3, "A den."),)),
    ],
)
def test_summary_matches_plan_without_decoding(checkpoint, settings, monkeypatch, request_):
    plan = plan_request(request_, checkpoint, settings)
    for name in ("read_image", "read_frames", "read_audio", "count_frames", "read_latents"):
        monkeypatch.setattr(input_reader, name, lambda *_, **__: pytest.fail("a file was decoded"))
    summary = summarize_request(request_, checkpoint, settings)
    assert not isinstance(summary, Plan)
    assert summary.workloads == plan.workloads
    assert summary.warnings == plan.warnings
    assert summary.reference_labels == plan.reference_labels
    for name in ("width", "height", "num_frames", "num_variations"):
        assert getattr(summary.output, name) == getattr(plan.output, name)


def test_summary_allocates_no_frames(checkpoint, settings):
    request = Request("A fox.", source="clip.mp4", strength=1, canvas="1344x768", references=("clip.mp4",))
    summarize_request(request, checkpoint, settings)  # imports diffusers
    peak_bytes = measure_peak_bytes(lambda: summarize_request(request, checkpoint, settings))
    assert peak_bytes < 3 * 1344 * 768 * 3  # three of its 56 frames


def test_summary_rejects_invalid_headers(checkpoint, settings):
    with pytest.raises(InputError, match=r"short\.mp4 lasts 0\.50 s"):
        summarize_request(Request("A fox.", references=("short.mp4",)), checkpoint, settings)
