import os
import re
from dataclasses import replace

import gradio as gr
import pytest
import spaces.config
import spaces.zero.config
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from h3_core import Request
from h3_engine.cost import estimator
from h3_engine.cost.estimator import Estimate
from h3_engine.cost.suggestions import suggest_smaller_request
from h3_studio.booking import QuotaError, ZeroGpuExecutor, get_booking_seconds, get_quota_seconds
from h3_studio.service.formatting import format_estimate, serialize_estimate

ESTIMATE = Estimate(30.2, 12, True)
SUGGESTION_PATTERNS = {"canvas": r"canvas (\S+)", "duration": r"duration (\d+)", "steps": r"(\d+) steps"}


def test_xlarge_costs_double_quota(settings):
    assert get_booking_seconds(ESTIMATE, settings) == 43
    assert get_quota_seconds(ESTIMATE, settings) == 86


@pytest.mark.parametrize(("factor", "expected_booking", "expected_quota"), [(1.0, 73, 73), (1.5, 49, 74)])
def test_large_doubles_compute_time(settings, monkeypatch, factor, expected_booking, expected_quota):
    monkeypatch.setattr(spaces.config.Config, "zero_gpu", True)
    monkeypatch.setattr(spaces.zero.config, "get_config", lambda: {"duration_factor": factor})
    large_settings = replace(settings, gpu_size="large")
    assert get_booking_seconds(ESTIMATE, large_settings) == expected_booking
    assert get_quota_seconds(ESTIMATE, large_settings) == expected_quota


@hypothesis_settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(10, 40), st.integers(10, 40), st.integers(2, 15), st.integers(1, 50), st.floats(0, 1))
def test_suggestions_are_valid_and_within_quota(model, width, height, duration, steps, quota_fraction):
    def get_workload_quota(workload):
        return get_quota_seconds(model.estimate_workloads([workload]), model.settings)

    request = Request("A fox.", canvas=f"{32 * width}x{32 * height}", duration=duration, steps=steps)
    (workload,) = model.plan(request).workloads
    quota = int(quota_fraction * (get_workload_quota(workload) - 1))
    advice = suggest_smaller_request(workload, get_workload_quota, quota)
    assert advice.startswith((f"What fits in {quota} s: ", "No useful clip"))
    for suggestion in re.findall(r"(?:: |or )([^(]+)\(", advice):
        changes = {
            name: match[1] if name == "canvas" else int(match[1])
            for name, pattern in SUGGESTION_PATTERNS.items()
            if (match := re.search(pattern, suggestion))
        }
        assert get_workload_quota(*model.plan(replace(request, **changes)).workloads) <= quota


def test_estimate_counts_runs(model, monkeypatch):
    monkeypatch.setattr(os, "fork", os.fork)  # undoes the executor's fork lock
    executor = ZeroGpuExecutor(model)
    monkeypatch.setattr(executor, "get_quota_seconds", lambda workloads: 20 + 45 * len(workloads))
    summary = model.summarize(Request("A fox.", variations=5))
    quota = executor.estimate_quota(summary)
    assert quota == {"quota_seconds": 245, "runs": 1, "max_runs": 3}
    estimate = serialize_estimate(summary, model.checkpoint, model.settings, model.estimate(summary))
    assert "245 s of your ZeroGPU quota in 1 run (up to 3 without PRO)" in format_estimate(estimate | quota)


def test_booking_covers_previews_by_the_tiny_decoder(model, monkeypatch):
    monkeypatch.setattr(os, "fork", os.fork)  # undoes the executor's fork lock
    monkeypatch.setattr(estimator, "load_rates", lambda *arguments: None)
    monkeypatch.setitem(estimator.H100_RATES, "decoded_tiles", 2.36 / 196)  # as measured for 124 frames at 1344x768
    workloads = model.summarize(Request("A fox.", canvas="960x544", step_cache=True)).workloads
    plain_seconds = model.estimate_workloads(workloads).seconds
    assert ZeroGpuExecutor(model).estimate_booking(workloads).seconds == plain_seconds  # a color map takes 0.3 ms
    executor = ZeroGpuExecutor(replace(model, settings=replace(model.settings, tiny_decoder_file="taeh3.safetensors")))
    preview_seconds = (executor.estimate_booking(workloads).seconds - plain_seconds) / (30 * estimator.MARGIN)
    assert 0.034 <= preview_seconds <= 1.3 * 0.034  # as measured on an H200


def test_slow_weight_files_lengthen_cold_allowance(model, monkeypatch):
    monkeypatch.setattr(estimator, "load_rates", lambda *arguments: None)
    arguments = replace(model.checkpoint, kind="random"), replace(model.settings, device="cuda", quant="int8"), True
    workloads = model.summarize(Request("A fox.")).workloads
    unmeasured, fast, slow = (
        estimator.estimate_seconds(workloads, *arguments, read_bytes_per_second=rate).cold_seconds
        for rate in (None, 50e9, 2e9)
    )
    assert fast == unmeasured
    assert slow - fast == pytest.approx(52e9 / 2e9 - 52e9 / 10e9)


@pytest.mark.parametrize(
    ("title", "message", "expected"),
    [
        ("illegal duration", "The requested GPU duration (400s) is larger than the maximum allowed", "400 s.*fits in"),
        (
            "quota exceeded",
            "(90s requested vs. -4s left). Try again in 1 day, 0:00:05.5. ",
            "0 s left.*1 day, 0:00:05 ",
        ),
        ("quota exceeded", "You have exceeded your ZeroGPU runs limit. ", "runs limit"),
        ("queue timeout", 'No GPU. <a style="color: red" href="/join">Sign up</a> for more.', "^No GPU. Sign up for"),
    ],
)
def test_scheduler_rejection_raises_quota_error(model, monkeypatch, title, message, expected):
    def reject_call(call):
        raise gr.Error(message, title=f"ZeroGPU {title}")

    monkeypatch.setattr(os, "fork", os.fork)  # undoes the executor's fork lock
    executor = ZeroGpuExecutor(model)
    executor.call_worker = reject_call
    with pytest.raises(QuotaError, match=expected):
        list(executor.run_plan(model.plan(Request("A fox.", canvas="1344x768"))))
