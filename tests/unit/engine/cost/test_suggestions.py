import re

import pytest

from h3_engine.cost.suggestions import suggest_smaller_request


def get_quota_seconds(workload):
    return workload.seq_len * workload.sampling.steps // 1000


def suggest(plan, quota):
    return suggest_smaller_request(plan.workloads[0], get_quota_seconds, quota)


def test_suggestions_cost_what_they_state(plan_clip):
    text = suggest(plan_clip(canvas="960x544"), 20)
    match = re.fullmatch(r"What fits in 20 s: canvas (\S+) \((\d+) s\), or duration (\d+) \((\d+) s\)\. ", text)
    smaller, shorter = plan_clip(canvas=match[1]), plan_clip(canvas="960x544", duration=int(match[3]))
    assert get_quota_seconds(smaller.workloads[0]) == int(match[2]) <= 20
    assert get_quota_seconds(shorter.workloads[0]) == int(match[4]) <= 20


@pytest.mark.parametrize(
    ("quota", "expected"), [(5, "What fits in 5 s: duration 2 with canvas"), (1, "No useful clip")]
)
def test_small_quota(plan_clip, quota, expected):
    assert suggest(plan_clip(canvas="960x544"), quota).startswith(expected)


def test_extension_keeps_duration(plan_clip):
    text = suggest(plan_clip(canvas="960x544", extend="clip.mp4"), 30)
    assert "canvas" in text
    assert "duration" not in text
