"""Chunked blocks, the page cache, the embedding cache, and the refusal of what cannot fit."""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from safetensors.torch import load_file

import h3_aoti
import h3_core
from h3_engine.errors import InputError
from h3_engine.kernels.backend import REFERENCE_BACKEND
from h3_engine.model.chunked_block import run_chunked_block
from h3_engine.offload.h2d_copier import HostToDeviceCopier
from h3_engine.offload.manager import OffloadManager
from h3_engine.pipeline import memory_budget, stages
from h3_engine.pipeline.embedding_store import EmbeddingStore, open_embedding_store
from h3_engine.planning import memory_fit
from h3_engine.planning.loras import make_typical_lora_set
from h3_engine.schema.request import Keyframe, Lora, Reference, Request, Shot
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_released_configs
from h3_engine.weights.manifest import read_manifest, write_manifest
from h3_engine.weights.store import map_tensors, write_store_file
from h3_studio.cli import diagnostics, main
from tests.support.checkpoints import make_settings
from tests.support.generation import CLIP_REQUEST, compute_latents_error, generate_latents, have_equal_latents
from tests.support.lora_files import sample_pairs, write_plain_lora


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 1e-2)])
def test_blocks_are_chunked_only_when_they_do_not_fit(precision, tolerance, monkeypatch, tmp_path):
    write_plain_lora(path := tmp_path / "style.safetensors", sample_pairs())
    request = replace(CLIP_REQUEST, steps=1, loras=(Lora(path, audio_scale=0.3),))
    model, calls = h3_core.load(make_settings(quant=precision), compiled=False), []
    run_in_small_chunks = partial(run_chunked_block, chunk_tokens=100)
    monkeypatch.setattr(stages, "run_chunked_block", lambda *args: calls.append(1) or run_in_small_chunks(*args))
    monkeypatch.setattr(memory_budget, "CHUNK_TOKENS", 100)
    weights, free_bytes = model.engine.weights, 2**40
    weights.offload_manager = OffloadManager(weights.components, model.engine.device, None, lambda _: free_bytes)
    expected = generate_latents(model, request)
    assert not calls
    free_bytes = 0
    assert compute_latents_error(generate_latents(model, request), expected) < tolerance
    assert len(calls) == len(weights.offload_manager.offloaded_blocks["transformer"]) > 1


def test_run_with_chunked_blocks_is_not_reported_as_compiled(model, monkeypatch):
    package, request = h3_aoti.State(), replace(CLIP_REQUEST, canvas="32x32", steps=1)
    monkeypatch.setattr(h3_core.Model, "package", package)
    monkeypatch.setattr(stages, "_plan_denoising_memory", lambda *_: (0, True))
    next(events := model.run(model.plan(request)))
    package.calls.compiled["decoder_blocks"] += 1  # as if the decoder ran compiled
    *_, finished = events
    assert not finished.compiled
    assert "in chunks" in finished.warnings[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="uses madvise")
@pytest.mark.parametrize("releases_sources", [False, True])
def test_copy_can_release_the_pages_of_its_source(tmp_path, releases_sources):
    values, path = torch.arange(2**21), tmp_path / "block.safetensors"
    write_store_file(path, {"weight": values}, "fingerprint", 1)
    source, destination, copier = load_file(path)["weight"], torch.zeros_like(values), HostToDeviceCopier(values.device)
    copier.wait(copier.submit([(source, destination)], releases_sources))
    resident_bytes = sum(region.rss for region in psutil.Process().memory_maps() if region.path == str(path))
    assert (resident_bytes < values.nbytes / 2) == releases_sources
    assert destination.equal(values)
    assert source.equal(values)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage/enabled").exists(), reason="needs huge pages")
def test_stored_weights_are_mapped_with_huge_pages(tmp_path):
    values, path = {"weight": torch.arange(2**12), "bias": torch.ones(3)}, tmp_path / "block.safetensors"
    write_store_file(path, values, "fingerprint", 1)
    tensors = map_tensors([path])
    (flags,) = re.findall(rf"{re.escape(str(path))}\n.*?VmFlags:(.*?)\n", Path("/proc/self/smaps").read_text(), re.S)
    assert "hg" in flags.split()
    torch.testing.assert_close(tensors, values, rtol=0, atol=0)


def test_embedding_is_read_from_disk_unless_damaged_or_of_another_encoder(model, tmp_path, monkeypatch):
    calls, request, directory = [], replace(CLIP_REQUEST, steps=1), tmp_path / "prompts"

    def generate_in_new_process(fingerprint="a", directory=directory):
        model.engine.prompt_cache.clear()
        monkeypatch.setattr(model.engine, "embedding_store", EmbeddingStore(directory, fingerprint))
        with model.engine.weights.components["text_encoder"].register_forward_hook(lambda *_: calls.append(1)):
            return generate_latents(model, request)

    expected = generate_in_new_process()
    assert have_equal_latents(generate_in_new_process(), expected)
    assert len(calls) == 1
    assert directory.stat().st_mode & 0o077 == 0
    (path,) = directory.iterdir()
    path.write_bytes(path.read_bytes()[:-4] + b"ZZZZ")
    assert have_equal_latents(generate_in_new_process(), expected)
    generate_in_new_process("b")
    assert have_equal_latents(generate_in_new_process(directory=path / "not-a-directory"), expected)
    assert len(calls) == 4


def test_stored_embedding_depends_on_the_text_encoder_and_its_precision(model, tmp_path):
    checkpoint = replace(model.checkpoint, kind="released")
    manifest = read_manifest(model.engine.weights.store, checkpoint.name)

    def open_store(precision=Precision.INT8, **fingerprints):
        write_manifest(tmp_path, replace(manifest, fingerprints=manifest.fingerprints | fingerprints))
        return open_embedding_store(checkpoint, replace(model.settings, cache=tmp_path, quant=precision), tmp_path)

    open_store().write_embedding("digest", embedding := torch.randn(3, 8))
    assert open_store(transformer="fine-tune").read_embedding("digest").equal(embedding)
    assert open_store(text_encoder="another file").read_embedding("digest") is None
    assert open_store(Precision.BF16).read_embedding("digest") is None


def test_embeddings_are_stored_except_on_a_space(model):
    checkpoint, store = replace(model.checkpoint, kind="released"), model.engine.weights.store
    assert open_embedding_store(checkpoint, model.settings, store).directory == model.settings.cache / "prompts"
    assert open_embedding_store(checkpoint, replace(model.settings, space_id="owner/name"), store) is None


@pytest.fixture
def summarize_on_gpu(checkpoint, monkeypatch):
    """Plan on a GPU of a nominal size, of which the driver takes 2 GiB."""

    def summarize_request(memory_gib, canvas, duration, **fields):
        monkeypatch.setattr(memory_fit, "get_gpu_capacity", lambda _: (memory_gib - 2) * 2**30)
        request = Request("A fox.", canvas=canvas, duration=duration, preset="quality", **fields)
        return h3_core.summarize_request(request, replace(checkpoint, kind="random"), make_settings(quant="int8"))

    return summarize_request


@pytest.mark.parametrize("arguments", [(24, "1344x768", 5), (16, "960x544", 5), (24, "1344x768", 15)])
def test_request_that_fits_is_planned(summarize_on_gpu, arguments):
    assert summarize_on_gpu(*arguments).workloads


@pytest.mark.parametrize(
    ("model_name", "gpu_size", "is_worker", "expected_gib"),
    [
        ("H200", "xlarge", False, 139),
        ("H200", "large", False, 69.5),
        ("RTX PRO 6000", "xlarge", False, 95),
        ("RTX PRO 6000", "large", False, 47.5),
        ("RTX PRO 6000", "large", True, 95),  # a worker's device properties are real
    ],
)
def test_zerogpu_capacity_is_that_of_the_booked_size(monkeypatch, model_name, gpu_size, is_worker, expected_gib):
    configs = json.loads(files("spaces.zero").joinpath("configs.json").read_text())
    config = next(config for config in configs if model_name in config["model"])
    properties = SimpleNamespace(name=config["model"], total_memory=config["memory"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_worker)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)
    settings = replace(make_settings(), device="cuda", space_id="owner/name", gpu_size=gpu_size)
    context_gib = 0.5
    assert memory_fit.get_gpu_capacity(settings) / 2**30 == pytest.approx(expected_gib - context_gib, abs=0.1)


def test_refusal_names_requests_that_fit(summarize_on_gpu):
    with pytest.raises(InputError, match=r"this GPU has 15\.0 GB") as raised:
        summarize_on_gpu(16, "1344x768", 15)
    assert raised.value.code == "insufficient_memory"
    canvas, duration = re.search(r"canvas (\d+x\d+), or duration (\d+)", str(raised.value)).groups()
    assert summarize_on_gpu(16, canvas, 15).workloads
    assert summarize_on_gpu(16, "1344x768", int(duration)).workloads
    with pytest.raises(InputError, match=r"; use a larger GPU\.$"):
        summarize_on_gpu(6, "960x544", 5)


@pytest.mark.parametrize(
    ("fields", "expected_names"),
    [
        ({"storyboard": (Shot("It runs.", duration=4), Shot("It sleeps.", duration=15))}, ["canvas"]),
        ({"output_duration": 15}, ["canvas"]),
        ({"duration": 15, "keyframes": (Keyframe(14, "wide.png"),)}, ["canvas"]),
        ({"duration": 14, "extend": "clip.mp4"}, ["canvas", "duration"]),
        ({"upscale": True}, ["canvas"]),  # the decoder needs too much at any duration
        ({"references": (Reference("image.png"),) * 3, "ref_size": "full"}, ["ref_size"]),
    ],
    ids=["storyboard", "output_duration", "late keyframe", "extension", "upscale", "full-size references"],
)
def test_each_suggestion_plans(summarize_on_gpu, planning_inputs, monkeypatch, fields, expected_names):
    monkeypatch.chdir(planning_inputs)
    fields = {"canvas": "1344x768", "duration": 5} | fields
    with pytest.raises(InputError, match="what fits: ") as raised:
        summarize_on_gpu(16, **fields)
    options = dict(option.split() for option in str(raised.value).partition("what fits: ")[2][:-1].split(", or "))
    assert list(options) == expected_names
    for name, value in options.items():
        assert summarize_on_gpu(16, **fields | {name: int(value) if name == "duration" else value}).workloads


def test_lora_counts_in_every_stage_and_its_packing_precedes_denoising(summarize_on_gpu):
    loras = make_typical_lora_set(get_released_configs()["transformer"], Precision.INT8)
    assert (round(loras.resident_bytes / 1e9, 2), round(loras.packing_bytes / 1e9, 2)) == (1.27, 1.76)
    for duration, activation_factor in ((5, 0), (15, 1)):  # the peak is in decoding, then in denoising
        (workload,) = summarize_on_gpu(80, "960x544", duration).workloads
        without_lora, with_lora = (
            memory_fit.get_min_gpu_bytes(replace(workload, sampling=sampling), Precision.INT8, REFERENCE_BACKEND)
            for sampling in (workload.sampling, replace(workload.sampling, loras=loras))
        )
        activation_bytes = activation_factor * workload.seq_len * loras.bytes_per_token
        assert with_lora - without_lora == loras.resident_bytes + activation_bytes


def test_only_ranks_that_share_a_clip_divide_its_memory(checkpoint, monkeypatch):
    monkeypatch.setattr(memory_fit, "get_gpu_capacity", lambda _: 14 * 2**30)
    monkeypatch.setenv("WORLD_SIZE", "4")
    request = Request("A fox.", canvas="1344x768", duration=15)
    arguments = (request, replace(checkpoint, kind="random"), make_settings(quant="int8"))
    assert h3_core.plan(*arguments, num_ranks=4).tasks
    with pytest.raises(InputError, match="GB of GPU memory"):
        h3_core.plan(*arguments)


@pytest.mark.parametrize("command", ["generate", "stream"])
def test_command_reports_out_of_memory_in_one_line(working_directory, monkeypatch, capsys, command):
    monkeypatch.setattr(stages, "run_text_encoder", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")))
    assert main([command, "A fox.", "-o", "a.mp4", "--canvas=32x32", "--duration=2"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("h3: The GPU ran out of memory; ")


def test_doctor_agrees_with_planning_on_a_small_machine(checkpoint, monkeypatch):
    checkpoint = replace(checkpoint, kind="random", configs=get_released_configs())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (16 * 2**30, 16 * 2**30))
    monkeypatch.setattr(diagnostics, "get_gpu_capacity", lambda _: 14 * 2**30)
    monkeypatch.setattr(diagnostics, "select_backend", lambda _: REFERENCE_BACKEND)
    monkeypatch.setattr(diagnostics, "get_host_memory_bytes", lambda: 32 * 2**30)
    *_, host_line, heading, _, large_line = diagnostics.describe_model(
        checkpoint, replace(make_settings(quant="int8"), device="cuda")
    )
    assert "each new prompt reads the text encoder from disk" in host_line
    assert heading.endswith("in 15.0 GB of GPU memory:")
    # 10 s would fit without the LoRA.
    assert large_line == "  1344x768: 5 s fits with offloading, 10 s does not fit, 15 s does not fit"


def test_step_cache_counts_in_planning(summarize_on_gpu):
    assert summarize_on_gpu(16, "1344x768", 10).workloads
    with pytest.raises(InputError, match="GB of GPU memory"):
        summarize_on_gpu(16, "1344x768", 10, step_cache=True)


def test_chunking_lowers_the_budget_of_a_long_sequence():
    for precision in Precision:
        arguments = (100_000, precision, REFERENCE_BACKEND)
        assert memory_budget.get_chunked_denoising_bytes(*arguments) < memory_budget.get_denoising_bytes(*arguments)
