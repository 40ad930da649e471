import gzip
import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from h3_engine.errors import InputError
from h3_engine.model.transformer import LoraState
from h3_engine.weights.configs import get_released_configs
from h3_train.forward import build_bidirectional_layout, patchify_latents, predict_velocities
from h3_train.lora import init_lora, load_lora, save_comfyui_lora, save_lora
from tests.support.training import get_inference_transformer, make_base, make_example, make_generator, make_random_lora

Q_PREFIX = "transformer.transformer_blocks.1.attn.to_q"


@pytest.fixture
def lora_path(tmp_path):
    save_lora(make_random_lora(1), tmp_path / "lora.safetensors", {})
    return tmp_path / "lora.safetensors"


def test_released_size_has_200_float32_modules():
    with torch.device("meta"):
        lora = init_lora(get_released_configs()["transformer"], 32, torch.Generator())
    assert len(list(lora.parameters())) == 2 * 200
    assert {parameter.dtype for parameter in lora.parameters()} == {torch.float32}


def test_initial_lora_does_not_change_the_output():
    base, example, sigmas = make_base(), make_example(0), (torch.tensor([0.5]),) * 2
    lora_state = init_lora(base.config, 4, make_generator(0)).pack_state(base)
    inputs = (build_bidirectional_layout(3, example.shape), example.text, patchify_latents(example.latents), sigmas)
    assert predict_velocities(base, lora_state, *inputs)[0].equal(predict_velocities(base, LoraState(), *inputs)[0])


def test_save_and_load_round_trip(lora_path):
    loaded = load_lora(lora_path, get_inference_transformer().config)
    torch.testing.assert_close(loaded.state_dict(), make_random_lora(1).state_dict(), rtol=0, atol=0)
    with safe_open(lora_path, "pt") as file:
        assert file.metadata()["alpha"] == "4"


def test_load_rejects_a_missing_block(lora_path):
    path = lora_path.with_stem("invalid")
    save_file({key: tensor for key, tensor in load_file(lora_path).items() if "blocks.3." not in key}, path)
    with pytest.raises(InputError, match=r"has no weights for transformer_blocks\.3"):
        load_lora(path, get_inference_transformer().config)


@pytest.mark.parametrize(
    ("prefix", "shapes", "message"),
    [
        ("transformer.proj_in", {"A": (4, 96), "B": (48, 4)}, "targets proj_in"),
        (Q_PREFIX, {"A": (2, 48), "B": (64, 2)}, "several ranks"),
        (Q_PREFIX, {"A": (4, 48)}, "separate down matrices"),
    ],
)
def test_load_rejects_other_structures(lora_path, prefix, shapes, message):
    path = lora_path.with_stem("invalid")
    overrides = {f"{prefix}.lora_{factor}.weight": torch.ones(shape) for factor, shape in shapes.items()}
    save_file(load_file(lora_path) | overrides, path)
    with pytest.raises(InputError, match=message):
        load_lora(path, get_inference_transformer().config)


def test_comfyui_layout_has_the_keys_and_shapes_of_a_published_lora(shared_data, tmp_path):
    header_path = shared_data / "real" / "fizgig-headers" / "minimax_minimax_training_adapter.json.gz"
    header = json.loads(gzip.decompress(header_path.read_bytes()))
    expected = {key: entry["shape"] for key, entry in header.items() if key.startswith("diffusion_model.blocks.0.")}
    lora = init_lora({**get_released_configs()["transformer"], "num_layers": 1}, 32, torch.Generator())
    save_comfyui_lora(lora, tmp_path / "lora.safetensors", {}, "transformer")
    assert {key: list(tensor.shape) for key, tensor in load_file(tmp_path / "lora.safetensors").items()} == expected
