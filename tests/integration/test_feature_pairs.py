"""Every pair of request features either generates a complete clip or is rejected during planning."""

from dataclasses import replace
from itertools import combinations, product

import pytest

from h3_core import InputError, Keyframe, Report
from h3_engine.media.mp4_metadata import make_clip_settings, read_settings
from h3_engine.pipeline.layout import pack_task
from tests.support.features import BASE_REQUEST, get_feature_files

EDITS, EXTENSIONS = ("retake", "mask", "strength", "new_sound"), ("extend_video", "extend_latents")
FEATURES = ("first_frame", "last_frame", "keyframes", "references", "soundtrack", *EXTENSIONS, "windows", "variations")
REJECTED_PAIRS = {
    *product((*EXTENSIONS, "windows"), EDITS),
    *product(["first_frame"], EXTENSIONS),
    *product(("first_frame", "last_frame"), ["retake"]),  # they are outside this retake's range
    *product(("first_frame", "last_frame", "keyframes", "soundtrack", "mask", "strength"), ["new_sound"]),
    ("windows", "variations"),
}
SUPPORTED_PAIRS = [pair for pair in combinations(FEATURES + EDITS, 2) if pair not in {*REJECTED_PAIRS, EXTENSIONS}]


@pytest.fixture(scope="module")
def make_request(model):
    files = get_feature_files(model)
    source = {"source": files.clip}
    fields = {
        "first_frame": {"first_frame": files.image},
        "last_frame": {"last_frame": files.image},
        "keyframes": {"keyframes": (Keyframe(1, files.image),)},
        "references": {"references": (files.image, files.song)},
        "soundtrack": {"soundtrack": files.song},
        "extend_video": {"extend": files.clip},
        "extend_latents": {"extend": files.latents},
        "windows": {"window_prompts": ("And then.",), "duration": 3.5},
        "variations": {"variations": 2},
        "retake": source | {"retake": (0.5, 1.5)},
        "mask": source | {"mask": files.mask},
        "strength": source | {"strength": 0.5},
        "new_sound": source | {"new_sound": True},
    }
    return lambda first, second: replace(BASE_REQUEST, **fields[first] | fields[second])


@pytest.mark.parametrize("pair", sorted(REJECTED_PAIRS), ids="+".join)
def test_conflicting_pair_is_rejected(model, make_request, pair):
    with pytest.raises(InputError, match=r"^[^;]+; [^;]+\.$"):
        model.plan(make_request(*pair))


@pytest.mark.slow
@pytest.mark.parametrize("pair", SUPPORTED_PAIRS, ids="+".join)
def test_supported_pair_generates_clip(model, make_request, tmp_path, pair):
    plan = model.plan(make_request(*pair))
    spec, sampling = plan.output, plan.sampling
    for task in plan.tasks:
        assert int(pack_task(task)["cu_seqlens"][1]) == task.seq_len
    events = model.write(plan, model.run(plan, previews=True), tmp_path / "a.mp4", tmp_path / "a.latents")
    reports = [event for event in events if isinstance(event, Report)]
    assert [(report.frames, report.complete) for report in reports] == [(spec.num_frames, True)] * spec.num_variations
    expected = make_clip_settings(plan.request, (spec.width, spec.height), spec.seed, sampling.preset, sampling.steps)
    assert read_settings(tmp_path / "a.mp4") == expected
    assert model.plan(replace(BASE_REQUEST, extend=tmp_path / "a.latents")).output.num_frames > 51
