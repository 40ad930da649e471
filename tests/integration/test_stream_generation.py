"""Streams through the Python API, on the miniature."""

import copy
import errno
import gc
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import h3_core
from h3_core import GenerationError, InputError, Progress, PromptChange
from h3_engine import geometry
from h3_engine.cost.work import count_work
from h3_engine.media.mp4_metadata import read_settings
from h3_engine.offload.manager import OffloadManager
from h3_engine.pipeline import memory_budget, stream
from h3_engine.planning.stream import send_prompt
from h3_engine.sampling.causal_sampler import CausalSampler
from h3_engine.sampling.cuda_graphs import CudaGraphCache
from h3_engine.schema.stream_config import StreamConfig
from h3_miniature.scene_files import read_clip
from tests.support import lora_files
from tests.support.checkpoints import get_miniature_directory, make_settings
from tests.support.generation import STREAM_REQUEST, collect_outputs, count_video_frames, run_request
from tests.support.measures import compute_relative_error
from tests.support.media_files import write_video

SCHEDULED_REQUEST = replace(STREAM_REQUEST, prompt_changes=(PromptChange(2.1, "A blue square rests."),))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.mp4"


@pytest.fixture(scope="module")
def opening(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("inputs") / "opening.mp4", 1)


def test_stream_writes_segments_and_mp4(model, output):
    with model.stream(STREAM_REQUEST, output) as live:
        segment_lengths = [count_video_frames(segment.path) for segment in live]
        with pytest.raises(InputError, match="has ended"):
            live.change_prompt("Too late.")
    assert segment_lengths == [17, 17, 17, 22]
    assert count_video_frames(output) == 73
    assert (live.report.complete, live.report.frames, live.report.preset) == (True, 73, "stream")


@pytest.mark.slow
def test_stream_is_seeded(model):
    first, second, other = (run_request(model, replace(STREAM_REQUEST, seed=seed)).yuv for seed in (3, 3, 4))
    assert np.array_equal(first, second)
    assert not np.array_equal(first, other)


def test_early_exit_keeps_finished_segments(model, output):
    with model.stream(replace(STREAM_REQUEST, duration=600), output) as live:
        next(segment for segment in live if segment.index == 2)
    assert not live.report.complete
    assert count_video_frames(output) == live.report.frames >= 34
    assert live.report.approximations == ("folded AdaLN",)
    assert list(output.parent.iterdir()) == [output]


def test_caller_exception_keeps_finished_segments(model, output):
    with pytest.raises(KeyError), model.stream(STREAM_REQUEST, output) as live:
        raise KeyError(next(iter(live)))
    assert count_video_frames(output) == live.report.frames
    assert list(output.parent.iterdir()) == [output]


def test_unstarted_stream_leaves_no_file(model, output):
    with model.stream(STREAM_REQUEST, output) as live:
        pass
    assert live.report is None
    assert not list(output.parent.iterdir())
    with pytest.raises(InputError, match="has ended"):
        live.change_prompt("Too late.")


def test_non_finite_chunk_raises_and_keeps_earlier_segments(model, output, monkeypatch):
    denoise_chunk = CausalSampler.denoise_chunk

    def corrupt_fourth_chunk(sampler):
        video, audio = denoise_chunk(sampler)
        return video * torch.nan if sampler.chunk_index == 4 else video, audio

    monkeypatch.setattr(CausalSampler, "denoise_chunk", corrupt_fourth_chunk)
    expected_error = pytest.raises(GenerationError, match=r"not finite at chunk 4 of 5.*first 1\.42 s are kept")
    with expected_error, model.stream(STREAM_REQUEST, output) as live:
        list(live)
    assert count_video_frames(output) == 34


def test_scheduled_prompt_applies_from_its_chunk(model):
    unchanged, scheduled = run_request(model, STREAM_REQUEST).yuv, run_request(model, SCHEDULED_REQUEST).yuv
    # Chunk 3 starts at frame 51, and the segment before it is decoded with two of its latents.
    assert np.array_equal(unchanged[:34], scheduled[:34])
    assert not np.array_equal(unchanged[51:], scheduled[51:])


def test_last_live_prompt_equals_scheduled_prompt(model, tmp_path):
    plan, channel, events = model.plan(STREAM_REQUEST), tmp_path / "prompt", []
    for event in model.run(plan, prompt_channel=channel):
        events.append(event)
        if event == Progress("sample", 3, 5):
            send_prompt(plan, model.checkpoint, "Something else.", channel)
            send_prompt(plan, model.checkpoint, "A blue square rests.", channel)
    assert np.array_equal(collect_outputs(events).yuv, run_request(model, SCHEDULED_REQUEST).yuv)


@pytest.mark.parametrize(
    ("prompt", "message"), [("x" * 2000, "room for 1,024"), (" ", "blank"), ("<|image_pad|>", "reserved")], ids=range(3)
)
def test_invalid_live_prompt_is_rejected(model, output, prompt, message):
    with model.stream(STREAM_REQUEST, output) as live, pytest.raises(InputError, match=message):
        live.change_prompt(prompt)


@pytest.mark.slow
@pytest.mark.parametrize("has_opening", [False, True])
def test_stored_live_prompts_reproduce_stream(model, opening, tmp_path, has_opening):
    changes = PromptChange(0.7, "Snow."), PromptChange(1.4, "Never used.")
    request = replace(
        STREAM_REQUEST, opening=opening if has_opening else None, prompt_changes=changes, embed_prompt=True
    )
    with model.stream(request, tmp_path / "live.mp4") as live:
        for event in live.writer_events:
            if event == Progress("sample", 2 + has_opening, len(live.plan.task.chunks)):
                live.change_prompt("Rain.")
    stored = read_settings(tmp_path / "live.mp4")
    changes = tuple(PromptChange(**change) for change in stored["stream"]["prompt_changes"])
    assert changes == (PromptChange(0.7, "Snow."), PromptChange(1.42, "Rain."))

    with model.stream(replace(request, prompt_changes=changes), tmp_path / "scheduled.mp4") as live:
        list(live)
    assert read_settings(tmp_path / "scheduled.mp4") == stored
    assert all(map(np.array_equal, *(read_clip(tmp_path / name) for name in ("live.mp4", "scheduled.mp4"))))


@pytest.mark.parametrize("has_opening", [False, True])
def test_first_generated_chunk_uses_request_prompt(model, opening, output, has_opening):
    request = replace(STREAM_REQUEST, opening=opening if has_opening else None, embed_prompt=True)
    with model.stream(request, output) as live:
        live.change_prompt("At once.")
        list(live)
    stored = read_settings(output)
    assert stored["prompt"] == STREAM_REQUEST.prompt
    assert stored["stream"]["prompt_changes"] == [{"seconds": 0.71, "prompt": "At once."}]


@pytest.mark.parametrize("stops_early", [False, True])
def test_remux_failure_keeps_mp4(model, output, monkeypatch, stops_early):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("h3_engine.media.remux.write_atomically", raise_disk_full)
    with model.stream(STREAM_REQUEST, output) as live:
        for segment in live:
            if segment.index == 0:
                live.change_prompt("Rain.")
            elif stops_early:
                break
    assert count_video_frames(output) == live.report.frames == (34 if stops_early else 73)
    assert any("lack the prompts" in warning for warning in live.report.warnings)


@pytest.mark.slow
def test_stream_continues_end_of_long_opening(model, tmp_path):
    request = replace(STREAM_REQUEST, opening=write_video(tmp_path / "long.mp4", 3, clicks_at=(2.5,)), duration=2)
    plan = model.plan(request)
    assert plan.output.num_frames == 51 + 56
    assert "starts with the last 2.12 s of long.mp4" in " ".join(plan.warnings)
    assert np.abs(plan.task.prefix.waveform[0]).argmax() / 32_000 == pytest.approx(2.5 - 21 / 24, abs=0.01)
    outputs, other_seed = collect_outputs(model.run(plan)), run_request(model, replace(request, seed=9))
    assert outputs.waveform.shape[1] == geometry.count_audio_samples(107)
    assert np.array_equal(outputs.yuv[:34], other_seed.yuv[:34])
    assert not np.array_equal(outputs.yuv[51:], other_seed.yuv[51:])


def test_short_opening_is_cropped_to_17_frames(model, opening):
    assert len(run_request(model, replace(STREAM_REQUEST, opening=opening, duration=2)).yuv) == 17 + 56


def test_stream_cannot_overwrite_opening(model, opening):
    request = replace(STREAM_REQUEST, opening=opening)
    with pytest.raises(InputError, match="also an input"), model.stream(request, opening) as live:
        list(live)


def test_weights_evicted_by_live_prompt_are_reloaded_once(monkeypatch, output):
    monkeypatch.setattr(memory_budget, "get_stream_bytes", lambda *_: 0)
    monkeypatch.setattr(memory_budget, "get_text_encoder_bytes", lambda *_: 0)
    graph_caches = []
    monkeypatch.setattr(stream, "CudaGraphCache", lambda: graph_caches.append(1) or CudaGraphCache())
    model = h3_core.load(make_settings(), compiled=False)
    weights = model.engine.weights

    def get_free_bytes(_):
        return capacity - sum(manager.groups[key].nbytes for key in manager.resident_keys)

    manager = OffloadManager(weights.components, torch.device("cpu"), get_free_bytes=get_free_bytes)
    weights.offload_manager = manager
    names = ("transformer", "vae", "audio_vae")
    capacity = sum(group.nbytes for (name, _), group in manager.groups.items() if name in names)
    capacity += sum(parameter.nbytes for parameter in weights.components["audio_vae"].parameters())  # for weight norm
    copied_bytes, graph_cache_counts = [], []
    with model.stream(STREAM_REQUEST, output) as live:
        capacity += live.plan.task.cache_bytes  # until it is allocated
        for segment in live:
            copied_bytes.append(weights.copied_bytes)
            graph_cache_counts.append(len(graph_caches))
            if segment.index == 1:
                capacity -= live.plan.task.cache_bytes
                live.change_prompt("Rain.")
    assert copied_bytes[0] == copied_bytes[1] < copied_bytes[2] == copied_bytes[3]
    assert np.diff(graph_cache_counts).tolist() == [0, 1, 0]  # graphs are discarded exactly when the weights move


@pytest.mark.slow
def test_memory_is_constant_over_long_stream(model):
    """A leak grows in every interval, unlike a cache. The filters exclude threads that earlier tests left running."""
    filters = [tracemalloc.Filter(True, f"*/{name}*") for name in ("h3_core", "h3_engine/", "numpy/", "torch/")]
    traced_bytes, tensor_bytes = [], []
    tracemalloc.start()
    try:
        for event in model.run(model.plan(replace(STREAM_REQUEST, duration=30, noisy_context=True))):
            if isinstance(event, Progress) and event.done in (10, 20, 30, 40):
                gc.collect()
                traced_bytes.append(
                    sum(each.size for each in tracemalloc.take_snapshot().filter_traces(filters).traces)
                )
                tensor_bytes.append(sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor))
    finally:
        tracemalloc.stop()
    assert np.diff(traced_bytes).min() < 50_000 / 3  # 10 segments are 2 MB
    assert np.diff(tensor_bytes).min() < 50_000 / 3  # tracemalloc does not count tensors


@pytest.mark.slow
def test_raven_lora_matches_merged_weights(tmp_path):
    """RAVEN adapts every linear, including the time embedder's, so it needs its own fold."""
    pairs = lora_files.sample_pairs(time=True)
    state_dict = lora_files.to_state_dict(lora_files.to_native_names(pairs), "base_model.model.dit.")
    lora_path = lora_files.save_lora(tmp_path / "raven.safetensors", state_dict)
    merged_transformer = copy.deepcopy(lora_files.get_reference_transformer())
    lora_files.merge_pairs(merged_transformer, pairs)
    merged_directory = tmp_path / "merged"
    merged_directory.mkdir()
    for path in get_miniature_directory().iterdir():
        if not path.name.startswith("transformer"):
            (merged_directory / path.name).symlink_to(path)
    merged_transformer.save_pretrained(merged_directory / "transformer")

    request = replace(STREAM_REQUEST, steps=None)
    lora_model = h3_core.load(make_settings(tmp_path / "cache", stream_lora=str(lora_path)), compiled=False)
    plan = replace(lora_model, checkpoint=replace(lora_model.checkpoint, kind="released")).plan(request)
    assert plan.task.config == StreamConfig()
    assert not plan.warnings
    merged_model = h3_core.load(make_settings(tmp_path / "cache", model_repo=merged_directory), compiled=False)
    assert "no causal LoRA" in merged_model.plan(request).warnings[0]
    actual, expected = collect_outputs(lora_model.run(plan)), run_request(merged_model, request)
    assert np.abs(actual.yuv.astype(int) - expected.yuv).max() <= 1
    assert compute_relative_error(actual.waveform, expected.waveform) < 1e-3


def test_work_counters_match_block_calls(model, opening):
    changes = (PromptChange(1.4, "Night falls on it."),)
    plan, calls = model.plan(replace(STREAM_REQUEST, steps=2, opening=opening, prompt_changes=changes)), []

    def record_shapes(block, arguments):
        _, read_address, *_ = arguments[-1]
        calls.append((len(arguments[0]), len(read_address)))

    with model.engine.weights.components["transformer"].blocks[0].register_forward_pre_hook(record_shapes):
        list(model.run(plan))
    work = count_work(plan.task.workload)
    actual_counts = {
        "steps": len(calls),
        "row_steps": sum(num_queries for num_queries, _ in calls),
        "attended_pairs": sum(num_queries * num_keys for num_queries, num_keys in calls),
    }
    for name, count in actual_counts.items():
        assert 0.98 * count <= work[name] <= 1.1 * count


def test_estimate_grows_with_duration(model):
    long_plan, short_plan = model.plan(replace(STREAM_REQUEST, duration=60)), model.plan(STREAM_REQUEST)
    assert model.estimate(long_plan).seconds > 15 * model.estimate(short_plan).seconds
