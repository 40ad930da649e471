"""Which stream requests `h3_core.plan` accepts, and with which configuration."""

import hashlib
from dataclasses import replace

import pytest

import h3_core
from h3_core import InputError, Lora, PromptChange, StreamRequest
from h3_engine.lora.types import LoraSet
from h3_engine.planning import memory_fit
from h3_engine.schema.stream_config import StreamConfig, serialize_stream_config
from h3_engine.weights.configs import get_released_configs
from h3_engine.weights.manifest import MergedLora
from tests.support.checkpoints import make_settings
from tests.support.generation import STREAM_REQUEST
from tests.support.lora_files import sample_pairs, save_lora, to_state_dict, write_plain_lora
from tests.support.media_files import write_image

CAUSAL_CONFIG = StreamConfig(10, 1, 2, "euler")


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    directory = tmp_path_factory.mktemp("loras")
    state_dict = to_state_dict(sample_pairs(only="ff.net.2"), "transformer.")
    causal = Lora(save_lora(directory / "causal.safetensors", state_dict, serialize_stream_config(CAUSAL_CONFIG)))
    style = Lora(save_lora(directory / "style.safetensors", state_dict))
    return {"causal": causal, "disabled": replace(causal, scale=0), "style": style}


@pytest.fixture
def released(checkpoint):
    return replace(checkpoint, kind="released")


@pytest.fixture
def full_size(checkpoint):
    return replace(checkpoint, kind="custom", configs=get_released_configs())


@pytest.fixture
def merged_lora(tmp_path):
    """(path, manifest entry) of a causal LoRA."""
    path = write_plain_lora(tmp_path / "a.safetensors", sample_pairs(only="ff"))
    digest, header = hashlib.sha256(path.read_bytes()).hexdigest(), serialize_stream_config(CAUSAL_CONFIG)
    return path, MergedLora("a.safetensors", digest, 1.0, ("transformer",), True, header)


@pytest.mark.parametrize("names", [(), ("style",), ("disabled",)])
def test_released_checkpoint_requires_causal_lora(released, settings, loras, names):
    with pytest.raises(InputError, match=r"trained on whole clips.*add a causal LoRA"):
        h3_core.plan(replace(STREAM_REQUEST, loras=tuple(loras[name] for name in names)), released, settings)


def test_two_causal_loras_are_rejected(released, settings, loras):
    with pytest.raises(InputError, match="both causal"):
        h3_core.plan(replace(STREAM_REQUEST, loras=(loras["causal"],) * 2), released, settings)


def test_causal_lora_sets_config(released, settings, loras):
    plan = h3_core.plan(StreamRequest("A fox.", loras=(loras["style"], loras["causal"])), released, settings)
    assert (plan.task.config, plan.output.width, plan.output.height, plan.warnings) == (CAUSAL_CONFIG, 832, 448, ())


def test_overriding_lora_config_warns(released, settings, loras):
    request = replace(STREAM_REQUEST, loras=(loras["causal"],), window=3, prompt_changes=(PromptChange(2, "Night."),))
    plan = h3_core.plan(request, released, settings)
    assert plan.task.config == replace(CAUSAL_CONFIG, window=3, steps=1)
    assert plan.warnings == ("The causal LoRA was not trained for window 3 or steps 1 or a change of prompt.",)


def test_full_size_checkpoint_requires_causal_lora(full_size, settings):
    with pytest.raises(InputError, match="add a causal LoRA"):
        h3_core.plan(STREAM_REQUEST, full_size, settings)


def test_merged_causal_lora_sets_config(full_size, settings, merged_lora):
    checkpoint = replace(full_size, merged=(merged_lora[1],))
    plan = h3_core.plan(replace(STREAM_REQUEST, steps=None), checkpoint, settings)
    assert plan.task.config == CAUSAL_CONFIG
    assert plan.sampling.loras is None


def test_merged_lora_cannot_be_applied_again(checkpoint, settings, merged_lora):
    path, entry = merged_lora
    with pytest.raises(InputError, match="merged into these weights already"):
        h3_core.plan(replace(STREAM_REQUEST, loras=(Lora(path),)), replace(checkpoint, merged=(entry,)), settings)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": ""}, "blank"),
        ({"duration": 602}, "from 2 to 600"),
        ({"chunk": 0}, "chunk is 0"),
        ({"window": 17}, "window is 17"),
        ({"steps": "4"}, "steps is '4'"),
        ({"sampler": ["euler"]}, "renoise or euler"),
        ({"noisy_context": 1}, "true or false"),
        ({"match_moments": float("nan")}, "from 0 to 1"),
        ({"opening": "absent.mp4"}, "absent.mp4"),
        ({"canvas": "4096x4096", "chunk": 35}, "smaller canvas, chunk or window"),
        ({"prompt_changes": [(1, "A")]}, "PromptChange objects"),
        ({"prompt_changes": [PromptChange(9, "A")]}, "where the stream ends"),
        ({"prompt_changes": [PromptChange(0.1, "A")]}, "would never be used"),
        ({"prompt_changes": [PromptChange(1.5, "A"), PromptChange(1.4, "B")]}, "would never be used"),
        ({"prompt_changes": [PromptChange(1, "A")], "chunk": 35}, "one chunk"),
    ],
)
def test_invalid_request_is_rejected(checkpoint, settings, fields, message):
    with pytest.raises(InputError, match=message):
        h3_core.plan(replace(STREAM_REQUEST, **fields), checkpoint, settings)


def test_kv_cache_must_fit_gpu(checkpoint, monkeypatch):
    monkeypatch.setattr(memory_fit, "get_gpu_capacity", lambda _: 22 * 2**30)
    checkpoint = replace(checkpoint, kind="random", configs=get_released_configs())
    settings = make_settings(quant="int8")

    def plan_stream(canvas):
        return h3_core.plan(replace(STREAM_REQUEST, canvas=canvas), checkpoint, settings)

    assert plan_stream("832x448").task.cache_bytes < 6 * 2**30
    with pytest.raises(InputError, match=r"needs 29\.3 GB .* has 23\.6 GB; what fits: canvas 1056x608\.") as raised:
        plan_stream("1344x768")
    assert raised.value.code == "insufficient_memory"
    assert plan_stream("1056x608").tasks

    lora_set = LoraSet("transformer", (), None, resident_bytes=5 * 10**9, packing_bytes=6 * 10**9, bytes_per_token=0)
    monkeypatch.setattr("h3_engine.planning.stream.build_lora_set", lambda *_: lora_set)
    with pytest.raises(InputError, match=r"needs 23\.7 GB"):
        plan_stream("832x448")


def test_image_opening_is_rejected(checkpoint, settings, tmp_path):
    with pytest.raises(InputError, match="is an image, and opening takes a video"):
        h3_core.plan(replace(STREAM_REQUEST, opening=write_image(tmp_path / "image.png")), checkpoint, settings)
