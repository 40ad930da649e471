"""The engine's blocks as a real compiled package: built, sent through the Hub, and used for every kind of request."""

import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from diffusers import MiniMaxH3Transformer3DModel

import h3_aoti
import h3_core
from benchmarks.adapters import write_random_adapter
from benchmarks.baseline import make_task_forward
from benchmarks.synthetic_media import write_noise_image, write_noise_video
from h3_core import Keyframe, Lora, Request, StreamRequest
from h3_engine.compilation import source_digest
from h3_engine.compilation.stack_specs import STREAM_STACK
from h3_engine.sampling import denoise
from h3_engine.schema.events import DecodedAudio, Latents, TaskFinished
from h3_studio.admin.packages import build_package
from h3_studio.cli import main
from h3_studio.workers.local import LocalExecutor
from tests.support.cache import REPO_ROOT
from tests.support.checkpoints import get_miniature_directory, make_environment, make_settings
from tests.support.hub import USER, WRITE_TOKEN
from tests.support.measures import compute_relative_error
from tests.support.package_fixtures import (
    BUILD_LOG,
    copy_miniature_package,
    get_miniature_build,
    install_released_manifest,
)

pytestmark = pytest.mark.usefixtures("isolated_inference")

REQUEST = Request("A kite over a beach.", canvas="96x64", duration=2, steps=2, seed=1)
GENERATE_SCRIPT = """
import json, sys
from tests.support.script import import_libraries
import_libraries()
import h3_core
model, request = h3_core.load(), h3_core.Request("A kite.", canvas="64x64", steps=1)
print(json.dumps([model.generate(request, sys.argv[1]).compiled, model.estimate(model.plan(request)).calibrated]))
"""


@pytest.fixture
def hub_token():
    return WRITE_TOKEN


@pytest.fixture(scope="module")
def compiled_model():
    return h3_core.load(make_settings(get_miniature_build(), quant="int8"))


@pytest.fixture(scope="module")
def uncompiled_model():
    return h3_core.load(make_settings(quant="int8"), compiled=False)


@pytest.fixture
def lora(compiled_model, tmp_path):
    config = compiled_model.checkpoint.configs["transformer"]
    return Lora(write_random_adapter(tmp_path / "lora.safetensors", config, rank=70), 4.0)


def run_plan(model, plan):
    """Return the Latents event and the last event."""
    events = list(model.run(plan))
    return next(event for event in events if isinstance(event, Latents)), events[-1]


def test_uploaded_package_and_rates_load_in_fresh_process(hub, tmp_path, monkeypatch, capsys):
    copy_miniature_package(tmp_path / "maintainer")
    variables = {"H3_QUANT": "int8", "H3_AOTI_REPO": f"{USER}/packages"}
    for name, value in make_environment(tmp_path / "maintainer", **variables).items():
        monkeypatch.setenv(name, value)
    assert main(["compile", "--upload"]) == 0
    assert capsys.readouterr().err.count(": up to date") == 4

    variables |= hub.get_environment(tmp_path / "user-home", WRITE_TOKEN) | {"H3_AOTI": "1"}
    command = [sys.executable, "-c", GENERATE_SCRIPT, tmp_path / "clip.mp4"]
    process = subprocess.run(command, cwd=REPO_ROOT, env=make_environment(**variables), capture_output=True, text=True)
    assert json.loads(process.stdout or "null") == [True, True], process.stderr[-3000:]


@pytest.mark.parametrize("case", ["text", "keyframe", "reference", "lora", "sparse", "guided", "retake", "extend"])
def test_clip_matches_uncompiled(compiled_model, uncompiled_model, lora, tmp_path, monkeypatch, case):
    image = write_noise_image(tmp_path / "image.png", 96, 64)
    video = write_noise_video(tmp_path / "video.mp4", 96, 64, num_frames=56, with_audio=True)
    fields = {
        "keyframe": {"first_frame": image, "duration": 3},
        "reference": {"references": (image,), "canvas": "64x128"},
        "lora": {"loras": (lora,)},
        "sparse": {"canvas": "320x192"},
        "guided": {"keyframes": (Keyframe(1, image),), "references": (image,), "soundtrack": video},
        "retake": {"source": video, "retake": (0.8, 1.5)},
        "extend": {"extend": video},
    }
    plan = compiled_model.plan(replace(REQUEST, **fields.get(case, {})))
    if case == "sparse":
        monkeypatch.setattr(denoise, "SPARSE_MIN_SEQ_LEN", 0)
        plan = replace(plan, tasks=(replace(plan.tasks[0], sampling=replace(plan.sampling, sparse=True)),))

    (actual, finished), (expected, uncompiled) = run_plan(compiled_model, plan), run_plan(uncompiled_model, plan)
    assert isinstance(finished, TaskFinished)
    assert finished.compiled
    assert not finished.warnings
    assert not uncompiled.compiled
    assert compute_relative_error(actual.video, expected.video) < 0.03
    assert compute_relative_error(actual.audio, expected.audio) < 0.05


@pytest.mark.parametrize("overrides", [{}, {"prompt": "A", "canvas": "32x96", "chunk": 3, "window": 1}])
def test_stream_matches_uncompiled(compiled_model, uncompiled_model, lora, overrides):
    request = StreamRequest(REQUEST.prompt, "64x32", 3, 1, 2, (lora,) if overrides else ())
    plan, mark = compiled_model.plan(replace(request, **overrides)), compiled_model.package.mark()
    actual, expected = (list(model.run(plan)) for model in (compiled_model, uncompiled_model))
    assert actual[-1].compiled
    assert not actual[-1].warnings
    assert (compiled_model.package.calls - mark).compiled[STREAM_STACK] > 50
    waveforms = ([e.waveform for e in events if isinstance(e, DecodedAudio)] for events in (actual, expected))
    assert compute_relative_error(*(np.concatenate(chunks, 1) for chunks in waveforms)) < 0.05


def test_accelerated_pipeline_runs_package(compiled_model):
    transformer = MiniMaxH3Transformer3DModel.from_pretrained(get_miniature_directory() / "transformer")
    forward = make_task_forward(transformer, compiled_model.plan(REQUEST).tasks[0])
    expected = forward()
    h3_core.accelerate_pipeline(SimpleNamespace(transformer=transformer), compiled_model.settings)
    actual = forward()
    assert h3_aoti.state([replace(compiled_model.stacks[0], blocks=list(transformer.model.blocks))]).usage().compiled
    assert compute_relative_error(actual.sample, expected.sample) < 0.05
    assert compute_relative_error(actual.audio_sample, expected.audio_sample) < 0.05


@pytest.mark.parametrize("reason", ["not a readable package", "stale"])
def test_unusable_package_raises_only_if_required(tmp_path, monkeypatch, reason):
    repo = copy_miniature_package(tmp_path)
    monkeypatch.setenv("H3_AOTI_REPO", str(repo))
    if reason == "stale":
        read_source = source_digest.read_module_source
        monkeypatch.setattr(source_digest, "read_module_source", lambda name: read_source(name) + "# edited\n")
    else:
        (archive,) = repo.rglob("decoder_blocks/package.pt2")
        archive.write_bytes(archive.read_bytes()[:-100])
    model = h3_core.load(make_settings(quant="int8"))
    assert "Uncompiled" in model.status()
    assert reason in model.status()
    assert not model.generate(REQUEST, tmp_path / "clip.mp4").compiled
    monkeypatch.setenv("H3_AOTI", "1")
    with pytest.raises(h3_aoti.PackageError, match="h3 compile"):
        h3_core.load(model.settings)


def test_released_manifest_is_reported_stale(tmp_path):
    model = h3_core.load(make_settings(tmp_path), compiled=False)
    install_released_manifest(model)
    assert h3_aoti.read_manifest(model.package_dir)["version"] == 1
    assert not model.use_package()
    assert "it is stale" in model.status()


def test_released_manifest_is_rebuilt(compiled_model):
    assert (get_miniature_build() / BUILD_LOG).read_text().count("it is stale") == 4
    assert compiled_model.package.patched


def test_first_build_in_compile_tab_reports_compiled_blocks(tmp_path):
    model = h3_core.load(make_settings(tmp_path, quant="int8"))
    assert "Uncompiled" in model.status()
    copy_miniature_package(tmp_path)  # the build reuses its stacks, and then loads and calibrates them
    *_, last_line = build_package(model, LocalExecutor(model), should_upload=False, replace=False)
    assert last_line == f"Compiled blocks: {model.package_key}."
    assert last_line in model.status()


def test_static_package_pads_shorter_requests(tmp_path, monkeypatch):
    """At fp32, which also covers how the precisions other than int8 skip an empty LoRA."""
    monkeypatch.setenv("H3_AOTI_SHAPE", "64x96x56")
    model = h3_core.load(make_settings(), compiled=False)
    stacks = model.stacks[:1]
    list(h3_aoti.build(stacks, tmp_path, "cpu"))
    plans = [model.plan(replace(REQUEST, prompt=prompt)) for prompt in ("Short.", "Long. " * 200, "Too long. " * 300)]
    uncompiled_latents = [run_plan(model, plan)[0] for plan in plans]

    h3_aoti.patch_blocks(stacks, tmp_path / "package")
    for plan, expected, fits in zip(plans, uncompiled_latents, (True, True, False), strict=True):
        actual, finished = run_plan(model, plan)
        assert finished.compiled == fits
        assert bool(finished.warnings) != fits
        assert compute_relative_error(actual.video, expected.video) < 1e-4
