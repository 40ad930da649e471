"""h3 train with images, keyframes, references and a training adapter, compared with inference."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import h3_core
from h3_engine.lora.targets import get_linear_shapes
from h3_engine.pipeline import stages
from h3_engine.schema.events import Latents
from h3_engine.weights.load import load_weights
from h3_train import losses
from h3_train.forward import build_example_layout
from h3_train.lora import save_lora
from h3_train.run import prepare_run
from tests.support.checkpoints import make_settings
from tests.support.measures import compute_relative_error
from tests.support.media_files import write_image, write_video
from tests.support.training import (
    get_inference_transformer,
    get_small_checkpoint,
    make_generator,
    make_random_lora,
    read_losses,
    write_config,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return h3_core.load(make_settings(model_repo=get_small_checkpoint(has_ref=True).directory), compiled=False)


@pytest.fixture
def references(train_dataset, model):
    """Return a directory with an image for each clip, and a video with audio too for clip1."""
    os.environ["H3_MODEL_REPO"] = model.settings.model_repo
    (directory := Path("references")).mkdir()
    for index in range(4):
        write_image(directory / f"clip{index}.png")
    shutil.copy(train_dataset / "clip2.mp4", directory / "clip1_1.mp4")
    return directory


def generate_video_latents(model, **options):
    plan = model.plan(h3_core.Request("A fox.", canvas="64x32", duration=2, steps=1, seed=3, **options))
    return torch.tensor(next(event for event in model.run(plan) if isinstance(event, Latents)).video)


@pytest.mark.parametrize("keys", [["first_frame", "last_frame"], ["references", "last_frame"]])
def test_conditioned_example_equals_the_inputs_of_inference(keys, model, references, monkeypatch):
    Path("one").mkdir()
    write_video(Path("one/clip1.mp4"), 56 / 24, width=64, height=32)
    write_config(duration=2, trigger="A fox.", **{key: "references" if key == "references" else True for key in keys})
    job = prepare_run(Path("one"), Path("run.toml"), Path("run"), model.settings)
    (clip,) = job.train_clips
    job.cache.encode_missing([clip], load_weights(job.checkpoint, job.settings), print)
    example = job.cache.load_example(clip)
    layout = build_example_layout(example, make_generator(0))

    frames = clip.read_frames(0, 56)
    Image.fromarray(frames[0]).save("first.png")
    Image.fromarray(frames[-1]).save("last.png")
    files = {"first_frame": "first.png", "last_frame": "last.png"}
    files["references"] = [h3_core.Reference(path) for path in sorted(references.glob("clip1*"))]
    calls, iter_steps = [], stages.iter_denoising_steps
    monkeypatch.setattr(stages, "iter_denoising_steps", lambda *a, **k: calls.append(a) or iter_steps(*a, **k))
    generate_video_latents(model, **{key: files[key] for key in keys})

    ((transformer, sequence, text, video, audio, *_),) = calls
    assert transformer is model.engine.weights.components[job.config.transformer]
    assert text.equal(example.text)
    for name, expected in vars(sequence).items():
        assert torch.as_tensor(getattr(layout.sequence, name)).equal(torch.as_tensor(expected)), name
    assert 0 < compute_relative_error(layout.context[0], video[: len(layout.context[0])]) < 0.01  # the noise differs
    assert layout.context[1].flatten().equal(audio[: len(layout.context[1])].flatten())
    assert clip.seq_len == sequence.num_tokens


def test_reference_lora_reads_back_in_both_layouts(model, references, run_train):
    run_train(references="references", learning_rate=0.01, sample_prompts=None, held_out=0, batch=2)
    assert all(key.startswith("transformer_ref.") for key in load_file("run/lora.safetensors"))
    inputs = [h3_core.Reference(references / "clip0.png")]
    native, comfyui = (
        generate_video_latents(model, references=inputs, loras=[h3_core.Lora(f"run/{stem}.safetensors")])
        for stem in ("lora", "lora_comfyui")
    )
    assert native.equal(comfyui)
    assert compute_relative_error(native, generate_video_latents(model, references=inputs)) > 0.01
    write_video(references / "clip1_1.mp4", 1, width=64, height=32)
    assert "changed (clip1.mp4)" in run_train(
        references="references", learning_rate=0.01, held_out=0, batch=2, steps=3, exit_code=2
    )


def test_missing_and_unpaired_references_are_named(references, run_train):
    write_image(references / "other.png")
    assert "caption: ../references/other.png.\n" in run_train("run", "--dry-run", references="references")
    (references / "clip0.png").unlink()
    assert "clip0.mp4 has no reference" in run_train(references="references", exit_code=2)


def test_images_and_first_frames_train_at_int8(run_train, train_dataset):
    os.environ["H3_QUANT"] = "int8"
    write_image(train_dataset / "photo.jpg")
    values = {"first_frame": True, "held_out": 0, "steps": 1, "batch": 5, "sample_prompts": None}
    stderr = run_train("run", "--trigger", "ohwx", **values)
    assert "at int8 on cpu" in stderr
    assert "without keyframes: photo.jpg." in stderr
    assert len(list(Path("run/samples").iterdir())) == 2


def write_training_adapter(path, **metadata):
    """Write random factors under the keys of ai-toolkit's adapters, which include the token refiner."""
    shapes, generator = get_linear_shapes(get_inference_transformer().config), make_generator(0)
    layers = {"attn.qkv_proj": ("attn.to_q", 3), "mlp.fc1": ("ff.net.0.proj", 1), "mlp.fc2": ("ff.net.2", 1)}
    tensors = {}
    for block in ("blocks.0", "blocks.2", "token_refiner.blocks.0"):
        for name, (layer, num_splits) in layers.items():
            out_features, in_features = shapes[f"transformer_blocks.0.{layer}"]
            for side, shape in {"A": (3, in_features), "B": (num_splits * out_features, 3)}.items():
                key = f"diffusion_model.{block}.{name}.lora_{side}.weight"
                tensors[key] = 0.2 * torch.randn(shape, generator=generator)
    save_file(tensors, path, metadata)


def test_training_adapter_applies_to_the_loss_and_not_to_samples(run_train, monkeypatch):
    write_training_adapter("adapter.safetensors", ss_base_model_version="minimax_h3")
    save_lora(make_random_lora(1), Path("start.safetensors"), {})
    values = {"start": "start.safetensors", "steps": 1, "sample_prompts": ["A fox."]}
    run_train("plain", **values)
    calls, predict = [], losses.predict_velocities
    monkeypatch.setattr(losses, "predict_velocities", lambda *a: calls.append((a, predict(*a))) or calls[-1][1])
    run_train("adapted", training_adapter="adapter.safetensors", **values)
    plain, adapted = (Path(run, "samples/step-000000-1.mp4").read_bytes() for run in ("plain", "adapted"))
    assert plain == adapted
    assert read_losses("plain")[1]["loss"] != read_losses("adapted")[1]["loss"]
    assert load_file("adapted/lora.safetensors").keys() == load_file("start.safetensors").keys()

    inference = h3_core.load(make_settings(model_repo=get_small_checkpoint().directory), compiled=False)
    loras = [h3_core.Lora(f"{stem}.safetensors") for stem in ("adapter", "start")]
    (task,) = inference.plan(h3_core.Request("A fox.", canvas="64x32", loras=loras)).tasks
    (_, _, *inputs), actual = calls[0]
    with inference.engine.lora_manager.activate("transformer", task.sampling.loras) as lora_state:
        expected = predict(inference.engine.weights.components["transformer"], lora_state, *inputs)
    assert compute_relative_error(actual[0], expected[0]) < 1e-5
    assert "training_adapter has other weights" in run_train("adapted", **values, exit_code=2)


def test_training_adapter_of_the_other_transformer_is_rejected(run_train):
    write_training_adapter("adapter.safetensors", ss_base_model_version="minimax_h3_ref2va")
    assert "for runs with references" in run_train(training_adapter="adapter.safetensors", exit_code=2)
