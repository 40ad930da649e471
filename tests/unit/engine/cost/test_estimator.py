"""Estimates at the released sizes on a mock H100, before and after calibration."""

from dataclasses import asdict, replace

import pytest
import torch

import h3_core
from h3_engine.cost import calibration, estimator
from h3_engine.cost.estimator import H100_RATES, MARGIN, estimate_seconds
from h3_engine.cost.rates import VERSION, Rates, save_rates
from h3_engine.cost.work import STAGE_COUNTERS, count_work
from h3_engine.plan.workload import StreamWorkload
from h3_engine.planning import make_plan
from h3_engine.planning.presets import resolve_sampling
from h3_engine.sampling.chunks import split_into_chunks
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.events import TaskFinished
from h3_engine.schema.stream_config import StreamConfig
from tests.support.checkpoints import make_settings

SM_COUNT = 132


@pytest.fixture(scope="module")
def full_size():
    return h3_core.open_checkpoint(make_settings(model_repo="random"))


@pytest.fixture
def gpu_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    for module in (estimator, calibration):
        monkeypatch.setattr(module, "get_sm_count", lambda _: SM_COUNT)
    return make_settings(tmp_path, model_repo="random", quant="int8", device="cuda")


def plan_kite(checkpoint, sparse=True, steps=8, **fields):
    return make_plan(h3_core.Request("A kite.", **fields), checkpoint, SamplingParams("quality", steps, 12, 3, sparse))


def test_default_request_fits_signed_out_quota(full_size, gpu_settings):
    estimate = h3_core.estimate(plan_kite(full_size), full_size, gpu_settings)
    assert not estimate.calibrated
    assert 20 < estimate.seconds < estimate.booking <= 60


@pytest.mark.parametrize(
    "change", [{"steps": 9}, {"duration": 6}, {"canvas": "1344x768"}, {"sparse": False}, {"variations": 2}]
)
def test_more_work_increases_estimate(full_size, gpu_settings, change):
    baseline, changed = (
        h3_core.estimate(plan_kite(full_size, **fields), full_size, gpu_settings) for fields in ({}, change)
    )
    assert changed.seconds > baseline.seconds


@pytest.mark.parametrize(("quant", "is_sparse"), [("int8", True), ("bf16", False), ("fp32", False)])
def test_sparse_preset_saves_time_only_if_quantized(full_size, gpu_settings, tmp_path, quant, is_sparse):
    (path := tmp_path / "presets.toml").write_text('version = 1\nmine.fl2va = {steps = 8, attention = "sparse"}')
    settings = replace(gpu_settings, quant=quant, presets=path)
    sampling = resolve_sampling(h3_core.Request("A kite.", preset="mine"), full_size, settings)
    assert sampling.sparse == is_sparse
    plans = make_plan(h3_core.Request("A kite."), full_size, sampling), plan_kite(full_size, sparse=False)
    preset_estimate, dense_estimate = (h3_core.estimate(plan, full_size, settings) for plan in plans)
    assert (preset_estimate == dense_estimate) != is_sparse


def test_fixed_length_padding_is_included(full_size, gpu_settings):
    workloads = plan_kite(full_size).workloads
    dynamic, shorter, longer = (
        estimate_seconds(workloads, full_size, gpu_settings, True, fixed_length=length).seconds
        for length in (None, 64, 40_000)
    )
    assert dynamic == shorter < longer / 2


def test_calibrated_rates_predict_unseen_request(full_size, gpu_settings):
    def simulate_stages(task):
        """Time `task` on a GPU three times slower than an H100."""
        work = count_work(task.workload)
        return {
            stage: sum(3 * work[name] * H100_RATES[name] for name in names) for stage, names in STAGE_COUNTERS.items()
        }

    log = calibration.measure_rates(
        lambda task: [TaskFinished(simulate_stages(task), ())], full_size, torch.device("cuda"), gpu_settings.quant
    )
    with pytest.raises(StopIteration) as stop:
        while True:
            next(log)
    rates, plan = stop.value.value, plan_kite(full_size, canvas="768x1024", duration=11, steps=5)
    expected = pytest.approx(MARGIN * sum(simulate_stages(plan.tasks[0]).values()), rel=1e-3)

    assert estimate_seconds(plan.workloads, full_size, gpu_settings, True, asdict(rates)).seconds == expected
    save_rates(rates, full_size, gpu_settings, compiled=True)
    assert h3_core.estimate(plan, full_size, gpu_settings).seconds == expected


@pytest.mark.parametrize(
    ("width", "height", "decoder", "measured_seconds"),
    [(832, 448, "vae", 0.697), (1344, 768, "vae", 2.39), (896, 512, "tiny_decoder", 0.79)],
)
def test_stream_estimate_is_up_to_30_percent_over_recorded_chunk_time(width, height, decoder, measured_seconds):
    config, num_chunks = StreamConfig(), 100
    workload = StreamWorkload(
        width=width,
        height=height,
        num_frames=(num_frames := 17 * num_chunks + 5),
        num_prefix_frames=0,
        sampling=replace(SamplingParams.from_stream_config(config), has_pending_lora=True),
        config=config,
        chunks=tuple(split_into_chunks(num_frames, config.chunk)),
        prompt_lengths=(16,),
        decoder=decoder,
    )
    seconds = MARGIN * sum(count * H100_RATES[name] for name, count in count_work(workload).items())
    assert 1 < seconds / (num_chunks * measured_seconds) < 1.3


def test_saved_rates_are_per_precision_and_compilation(full_size, gpu_settings):
    plan = plan_kite(full_size)
    save_rates(Rates(H100_RATES, SM_COUNT), full_size, gpu_settings, compiled=True)
    assert estimate_seconds(plan.workloads, full_size, gpu_settings, compiled=True).calibrated
    assert not estimate_seconds(plan.workloads, full_size, gpu_settings, compiled=False).calibrated
    assert not h3_core.estimate(plan, full_size, replace(gpu_settings, quant="fp8")).calibrated


def test_corrupt_rates_are_ignored(full_size, gpu_settings):
    workloads, valid = plan_kite(full_size).workloads, asdict(Rates(H100_RATES, SM_COUNT))
    uncalibrated = estimate_seconds(workloads, full_size, gpu_settings, True)
    assert not uncalibrated.calibrated
    assert estimate_seconds(workloads, full_size, gpu_settings, True, valid).calibrated
    corrupt = [[1], "text", {"version": VERSION}, valid | {"extra": 1}, valid | {"version": 0}]
    for value in (None, "1", [], {}, -1, float("nan"), float("inf")):
        corrupt += [valid | {"seconds": value}, valid | {"processors": value}]
        corrupt.append(valid | {"seconds": H100_RATES | {"steps": value}})
    for rates in corrupt:
        assert estimate_seconds(workloads, full_size, gpu_settings, True, rates) == uncalibrated


def test_estimate_sums_windows(plan_clip, checkpoint, settings):
    plan = plan_clip(duration=30, window_prompts=("On.",))
    window_seconds = [estimate_seconds([task.workload], checkpoint, settings, False).seconds for task in plan.tasks]
    assert len(window_seconds) == 3
    assert h3_core.estimate(plan, checkpoint, settings).seconds == pytest.approx(sum(window_seconds))


def test_variations_encode_inputs_once(plan_clip, checkpoint, settings):
    plans = (plan_clip(first_frame="image.png", variations=count) for count in (1, 3))
    one, three = (h3_core.estimate(plan, checkpoint, settings).seconds for plan in plans)
    assert 2 * one < three < 3 * one
