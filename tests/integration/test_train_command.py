"""h3 train, from a directory of clips to a LoRA that inference uses."""

from pathlib import Path

import av
import pytest
import torch
from safetensors.torch import load_file

import h3_core
from h3_engine.lora.loader import read_adapter
from h3_engine.planning.prompt_inputs import tokenize_prompt
from h3_engine.sampling.causal_sampler import CausalSampler
from h3_engine.schema.events import Latents
from h3_engine.schema.stream_config import StreamConfig
from h3_train.lora import load_lora, save_lora
from h3_train.rollouts import run_causal_rollout
from h3_train.types import ClipShape, Example
from tests.support.checkpoints import load_reference_pipeline
from tests.support.measures import compute_relative_error
from tests.support.training import (
    get_inference_transformer,
    get_small_checkpoint,
    have_equal_weights,
    make_base,
    make_generator,
    make_random_lora,
    make_small_settings,
    read_losses,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return h3_core.load(make_small_settings(), compiled=False)


def generate_latents(model, request):
    latents = [event for event in model.run(model.plan(request)) if isinstance(event, Latents)]
    return torch.tensor(latents[0].video), torch.tensor(latents[0].audio)


def read_trained_adapter(run_directory):
    return read_adapter(Path(run_directory, "lora.safetensors"), "transformer", get_inference_transformer().config)


def test_run_logs_losses_and_writes_samples(run_train):
    stderr = run_train(steps=4, save_every=2, learning_rate=0.01, sample_prompts=None)
    assert "Step 4 of 4: loss " in stderr
    assert "Step 0: held-out loss " in stderr
    assert "Held out: clip1.mp4." in stderr
    assert "only the video is trained on: clip0.mp4." in stderr
    held_out = [record for record in read_losses("run") if "held_out" in record]
    assert [record["step"] for record in held_out] == [0, 2, 4]
    assert held_out[2]["held_out"] < held_out[0]["held_out"]
    assert have_equal_weights("run/lora.safetensors", "run/lora-000004.safetensors")
    samples = sorted(Path("run/samples").iterdir())
    assert len({path.read_bytes() for path in samples}) == 3
    with av.open(samples[-1]) as sample:
        assert [(frame.width, frame.height) for frame in sample.decode(video=0)] == [(64, 32)] * 22
        assert sample.streams.audio


def test_trained_lora_gives_the_same_latents_in_diffusers(model, run_train, monkeypatch):
    run_train(steps=4, learning_rate=0.01)
    options = {"prompt": "A fox.", "canvas": "64x32", "duration": 2, "steps": 2, "seed": 3}
    video, audio = generate_latents(model, h3_core.Request(**options, loras=(h3_core.Lora("run/lora.safetensors"),)))
    pipeline = load_reference_pipeline(get_small_checkpoint().directory)
    pipeline.load_lora_weights("run/lora.safetensors")
    monkeypatch.setattr(type(pipeline), "min_duration", 2)
    arguments = {"height": 32, "width": 64, "num_frames": 56, "num_inference_steps": 3, "generator": make_generator(3)}
    expected = pipeline(prompt="A fox.", **arguments, output_type="pt", output=["latents", "audio_latents"])
    assert compute_relative_error(video, expected["latents"]) < 1e-4
    assert compute_relative_error(audio, expected["audio_latents"]) < 1e-4
    assert compute_relative_error(video, generate_latents(model, h3_core.Request(**options))[0]) > 0.01


def test_self_forcing_starts_from_a_diffusion_forcing_lora(run_train):
    sampling = "steps = 2\nchunk = 3"
    run_train("first", objective="diffusion-forcing", learning_rate=0.01, position_gap=5, sampling=sampling)
    values = {"objective": "self-forcing", "canvas": "64x32", "rank": None, "start": "first/lora.safetensors"}
    stderr = run_train("second", **values, critic_steps=2, sample_prompts=["A fox."])
    assert "held-out distance to the teacher" in stderr
    assert "Distillation uses only the captions of: clip0.mp4" in stderr
    first, second = (load_file(f"{run}/lora.safetensors") for run in ("first", "second"))
    assert all(0 < (second[key] - first[key]).abs().max() < 1e-4 for key in first)
    assert read_trained_adapter("second").stream_config == StreamConfig(chunk=3, steps=2)


def test_stream_with_a_trained_lora_matches_the_training_rollout(model, run_train, monkeypatch):
    save_lora(make_random_lora(1), Path("start.safetensors"), {})
    values = {"objective": "self-forcing", "canvas": "64x32", "start": "start.safetensors", "held_out": 0}
    run_train(**values, critic_steps=2, sampling="steps = 2\nchunk = 3")
    path, chunks, denoise_chunk = Path("run/lora.safetensors"), [], CausalSampler.denoise_chunk
    plan = model.plan(h3_core.StreamRequest("A fox.", "64x32", duration=2, seed=3, loras=(h3_core.Lora(path),)))
    with monkeypatch.context() as patch:
        patch.setattr(CausalSampler, "denoise_chunk", lambda self: chunks.append(denoise_chunk(self)) or chunks[-1])
        list(model.run(plan))

    prompt_inputs = tokenize_prompt("A fox.", [], get_small_checkpoint().processor)
    text = model.engine.weights.components["text_encoder"](prompt_inputs, "cpu")
    base, example = make_base(), Example(text, ClipShape(plan.output.num_frames, 32, 64))
    config = StreamConfig(chunk=3, steps=2)
    rollout = run_causal_rollout(base, load_lora(path, base.config), example, config, make_generator(3))
    assert compute_relative_error(torch.cat([video for video, _ in chunks], dim=2), rollout.latents[0]) < 1e-5


def test_few_step_trains_a_bidirectional_lora_from_captions_alone(run_train, train_dataset):
    for path in train_dataset.glob("*.mp4"):
        path.unlink()
    save_lora(make_random_lora(1), Path("teacher.safetensors"), {})
    stderr = run_train(objective="few-step", teacher="teacher.safetensors", canvas="32x32", critic_steps=2, held_out=0)
    assert "h3 generate --lora" in stderr
    assert "have no clip" not in stderr
    adapter = read_trained_adapter("run")
    assert adapter.stream_config is None
    assert (adapter.few_step_config.steps, adapter.few_step_config.sampler) == (2, "euler")
    loss_names = [sorted(record.keys() - {"version", "step"}) for record in read_losses("run")]
    assert loss_names == [["critic"], ["critic", "mismatch"]]


def test_rank_must_match_the_initial_lora(run_train):
    save_lora(make_random_lora(1), Path("start.safetensors"), {})
    assert "rank is 8, and the LoRA to start from has 4" in run_train(start="start.safetensors", rank=8, exit_code=2)
