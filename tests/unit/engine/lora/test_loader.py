"""The LoRA loader: scales, row orders, invalid files, and unusual but valid files."""

import json
import random
import re

import pytest
import torch
from accelerate import init_empty_weights
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_minimax_h3_lora_to_diffusers

from h3_engine.errors import InputError
from h3_engine.lora.header import MAX_FILE_BYTES
from h3_engine.lora.loader import read_adapter
from h3_engine.lora.targets import get_linear_shapes
from tests.support.lora_files import (
    get_reference_transformer,
    sample_pairs,
    save_lora,
    to_native_names,
    to_state_dict,
    write_plain_lora,
)

FC2 = "transformer_blocks.0.ff.net.2"
ONE = torch.ones(1)


def read_weight_updates(path, transformer="transformer", alpha=None, config=None):
    adapter = read_adapter(path, transformer, config or dict(get_reference_transformer().config), alpha)
    factors = {target.name: target.get_factors(adapter.map_file()) for target in adapter.targets}
    return {name: up @ down for name, (down, up) in factors.items()}


def assert_reads_as(path, pairs, **options):
    torch.testing.assert_close(
        read_weight_updates(path, **options), {name: up @ down for name, (down, up) in pairs.items()}
    )


def make_pair(module, out_features, in_features, rank=2):
    return {
        f"{module}.lora_A.weight": torch.ones(rank, in_features),
        f"{module}.lora_B.weight": torch.ones(out_features, rank),
    }


VALID_PAIR = make_pair(FC2, 96, 128)
RANK_4_PAIR = make_pair("proj_in", 96, 96, rank=4)


def test_linear_shapes_match_released_model():
    with init_empty_weights():
        reference = MiniMaxH3Transformer3DModel()
    linears = {name: module for name, module in reference.named_modules() if isinstance(module, torch.nn.Linear)}
    assert get_linear_shapes(reference.config) == {name: tuple(module.weight.shape) for name, module in linears.items()}


@pytest.mark.parametrize("infix", ["", ".default"])
def test_native_row_order_matches_diffusers_converter(tmp_path, infix):
    config = dict(get_reference_transformer().config) | {"attention_head_dim": 128}  # the converter assumes it
    state_dict = make_pair("blocks.1.attn.qkv_proj", 768, 96) | make_pair("token_refiner.blocks.0.mlp.fc1", 256, 96)
    torch.manual_seed(0)
    state_dict = {
        key.replace(".weight", f"{infix}.weight"): torch.randn(value.shape) for key, value in state_dict.items()
    }
    converted = _convert_non_diffusers_minimax_h3_lora_to_diffusers(state_dict)
    actual = read_weight_updates(save_lora(tmp_path / "native.safetensors", state_dict), config=config)
    torch.testing.assert_close(
        actual, read_weight_updates(save_lora(tmp_path / "converted.safetensors", converted), config=config)
    )


@pytest.mark.parametrize("rslora", [False, True])
def test_scales_match_peft(tmp_path, rslora):
    peft = pytest.importorskip("peft")
    peft_config = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=["to_q", "to_out.0", "ff.net.0.proj", "adaln_proj.linear"],
        rank_pattern={"adaln_proj.linear": 2},
        alpha_pattern={"^transformer_blocks.1.attn.to_q": 1, r"attn\.to_q": 9},
        use_rslora=rslora,
        init_lora_weights=False,
    )
    wrapped = peft.get_peft_model(
        MiniMaxH3Transformer3DModel.from_config(get_reference_transformer().config), peft_config
    )
    wrapped.save_pretrained(tmp_path, save_embedding_layers=False)
    layers = {name: layer for name, layer in wrapped.base_model.model.named_modules() if hasattr(layer, "lora_A")}
    expected = {name: layer.get_delta_weight("default").detach() for name, layer in layers.items()}
    torch.testing.assert_close(read_weight_updates(tmp_path / "adapter_model.safetensors"), expected)

    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(InputError, match=r"keeps its alpha in adapter_config\.json"):
        read_weight_updates(tmp_path / "adapter_model.safetensors")


def test_alpha_precedence_is_file_preset_publisher(tmp_path):
    pairs = sample_pairs(rank=128, only=FC2)
    state_dict = to_state_dict(pairs, infix=".default", alpha=8)
    assert_reads_as(save_lora(tmp_path / "header.safetensors", state_dict, {"alpha": "8"}), pairs, alpha=128)
    assert_reads_as(save_lora(tmp_path / "minimax_h3_fl2v_turbo_4step_v0.1.safetensors", state_dict), pairs)
    renamed = save_lora(tmp_path / "renamed.safetensors", state_dict)
    assert_reads_as(renamed, pairs, alpha=8)
    with pytest.raises(InputError, match="16 times too strong"):
        read_weight_updates(renamed)


def test_key_prefix_selects_transformer(tmp_path):
    first, second = sample_pairs(1, only=FC2), sample_pairs(2, only=FC2)
    both = save_lora(
        tmp_path / "both.safetensors", to_state_dict(first, "transformer.") | to_state_dict(second, "transformer_ref.")
    )
    assert_reads_as(both, first)
    assert_reads_as(both, second, transformer="transformer_ref")
    with pytest.raises(InputError, match="is for the Ref2VA transformer"):
        read_weight_updates(save_lora(tmp_path / "ref.safetensors", to_state_dict(second, "transformer_ref.")))


def test_unaligned_tensors_and_mixed_dtypes_are_read(tmp_path):
    state_dict = {key: value.bfloat16() if "lora_A" in key else value.half() for key, value in VALID_PAIR.items()}
    path = save_lora(tmp_path / "odd.safetensors", state_dict | {f"{FC2}.alpha": torch.tensor([3])})
    data = path.read_bytes()
    header_size = int.from_bytes(data[:8], "little")
    path.write_bytes(
        (header_size + 1).to_bytes(8, "little") + data[8 : 8 + header_size] + b" " + data[8 + header_size :]
    )
    assert torch.equal(read_weight_updates(path)[FC2], torch.full((96, 128), 3.0))


def test_adapter_is_cached_until_file_changes(tmp_path):
    path, config = (
        write_plain_lora(tmp_path / "style.safetensors", sample_pairs()),
        dict(get_reference_transformer().config),
    )
    first = read_adapter(path, "transformer", config)
    assert read_adapter(path, "transformer", config) is first
    write_plain_lora(path, sample_pairs(1))
    assert read_adapter(path, "transformer", config).sha256 != first.sha256


def make_peft_metadata(**peft_config):
    return {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 2} | peft_config)}


INVALID_FILES = [
    ("DoRA", VALID_PAIR | {f"{FC2}.dora_scale": ONE}, None),
    ("DoRA", VALID_PAIR | {f"{FC2}.lora_magnitude_vector.default.weight": ONE}, None),
    ("DoRA", VALID_PAIR, make_peft_metadata(use_dora=True)),
    ("LoKr", {"lycoris_blocks_0_mlp_fc2.lokr_w1": ONE}, None),
    ("LoHa", {"lora_unet_blocks_0_mlp_fc2.hada_w1_a": ONE}, None),
    ("extra output heads", VALID_PAIR | {"proj_out.weight": torch.ones(32, 96, 96)}, None),
    ("extra output heads", VALID_PAIR | {"diffusion_model.final_layer.video_out.set_weight": ONE}, None),
    ("extra output heads", make_pair("proj_out", 32 * 96, 96), None),
    (
        "both 8 and 32 channels",
        make_pair("norm_out.linear", 2 * 96, 32) | make_pair("blocks.0.adaln_proj.linear", 18 * 96, 8),
        None,
    ),
    ("pruned checkpoint", VALID_PAIR | {"adaln_t_table": ONE}, None),
    ("FastH3", VALID_PAIR | {"transformer_blocks.0.attn.to_gate_compress.set_weight": ONE}, None),
    ("full weights or biases", VALID_PAIR | {f"{FC2}.diff_b": ONE}, None),
    ("FlashGen", VALID_PAIR, {"base_schedule": "1.0,0.7,0.4,0.15,0.0"}),
    ("HyperFlow", VALID_PAIR | make_pair("endpoint_time_embedder.linear_1", 64, 32), None),
    ("text encoder", VALID_PAIR | make_pair("lora_te_layers_0_mlp_up_proj", 8, 8), None),
    ("not a LoRA tensor", VALID_PAIR | {"norm_out.norm.weight\n<b>": ONE}, None),
    ("layer that this checkpoint lacks", VALID_PAIR | make_pair("transformer_blocks.5.ff.net.2", 96, 128), None),
    ("layer that this checkpoint lacks", make_pair("lora_unet_double_blocks_0_img_attn_qkv", 8, 8), None),
    ("5376x14336, and this checkpoint's is 96x128", make_pair(FC2, 5376, 14336), None),
    ("no up matrix", {f"{FC2}.lora_A.weight": torch.ones(2, 128)}, None),
    ("no down matrix", VALID_PAIR | {"proj_in.alpha": ONE}, None),
    ("not the factors", VALID_PAIR | {f"{FC2}.lora_A.weight": torch.ones(3, 128)}, None),
    ("not the factors", make_pair(FC2, 96, 128, rank=0), None),
    ("under two names", VALID_PAIR | make_pair("blocks.0.mlp.fc2", 96, 128), None),
    ("more than one adapter", VALID_PAIR | {f"{FC2}.lora_A.second.weight": torch.ones(2, 128)}, None),
    ("no tensors", {}, None),
    (
        "not finite",
        VALID_PAIR | {f"{FC2}.lora_B.weight": torch.ones(96, 2).index_fill(0, torch.tensor(50), torch.nan)},
        None,
    ),
    ("not finite", VALID_PAIR | {f"{FC2}.lora_A.weight": torch.full((2, 128), -torch.inf).half()}, None),
    ("as F8_E4M3", {key: value.to(torch.float8_e4m3fn) for key, value in VALID_PAIR.items()}, None),
    ("as integers", {key: value.int() for key, value in VALID_PAIR.items()}, None),
    ("alpha of 'nan'", VALID_PAIR | {f"{FC2}.alpha": ONE * torch.nan}, None),
    ("alpha of 'high'", VALID_PAIR, {"alpha": "high"}),
    ("not one number", VALID_PAIR | {f"{FC2}.alpha": torch.ones(2)}, None),
    ("two different alphas", VALID_PAIR, {"alpha": "2", "lora_alpha": "4"}),
    ("ranks from 2 to 4 but one alpha", VALID_PAIR | RANK_4_PAIR, {"alpha": "8"}),
    ("none for proj_in", VALID_PAIR | RANK_4_PAIR | {f"{FC2}.alpha": ONE}, {"alpha": "1"}),
    ("alpha_pattern", VALID_PAIR, make_peft_metadata(alpha_pattern={"(.*)*x": 1})),
    ("not a JSON object", VALID_PAIR, {"lora_adapter_metadata": "[1]"}),
    ("row order is unclear", make_pair("transformer_blocks.0.ff.net.0.proj", 256, 96), {"swiglu_gate_first": "maybe"}),
    ("interleaved by head", make_pair("blocks.0.attn.qkv_proj", 192, 96), {"qkv_layout": "other"}),
]


@pytest.mark.parametrize(("reason", "state_dict", "metadata"), INVALID_FILES, ids=[case[0] for case in INVALID_FILES])
def test_error_names_file_and_reason(tmp_path, reason, state_dict, metadata):
    with pytest.raises(InputError, match=rf"^style\.safetensors .*{re.escape(reason)}.*\.$"):
        read_weight_updates(save_lora(tmp_path / "style.safetensors", state_dict, metadata))


def test_ambiguous_qkv_order_is_rejected(tmp_path):
    state_dict = to_state_dict(to_native_names(sample_pairs(only="attn")), "diffusion_model.", ".default")
    with pytest.raises(InputError, match="qkv_layout"):
        read_weight_updates(save_lora(tmp_path / "style.safetensors", state_dict))


def test_non_safetensors_or_truncated_file_is_rejected(tmp_path):
    path = tmp_path / "style.safetensors"
    valid_bytes = save_lora(path, VALID_PAIR).read_bytes()
    torch.save(VALID_PAIR, path)
    for file_bytes, reason in [
        (path.read_bytes(), "not a safetensors file"),
        (b"abc", "not a safetensors file"),
        (valid_bytes[:-1], "truncated"),
        (b"\xff" * 8 + b"{}", "header over"),
    ]:
        path.write_bytes(file_bytes)
        with pytest.raises(InputError, match=reason):
            read_weight_updates(path)


def test_oversized_file_is_rejected(tmp_path):
    path = tmp_path / "style.safetensors"
    with path.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read_weight_updates(path)


def test_corrupted_header_is_rejected_or_harmless(tmp_path):
    valid_bytes = save_lora(tmp_path / "valid", VALID_PAIR | {f"{FC2}.alpha": ONE}, {"alpha": "1"}).read_bytes()
    expected, rng = read_weight_updates(tmp_path / "valid")[FC2], random.Random(0)
    for index in range(300):
        corrupted = bytearray(valid_bytes)
        corrupted[rng.randrange(8 + int.from_bytes(valid_bytes[:8], "little"))] = rng.choice(b'019,.:"[]{}aAB_ \xff')
        (path := tmp_path / str(index)).write_bytes(corrupted)
        try:
            (update,) = read_weight_updates(path).values()
        except InputError:
            continue
        assert torch.equal(update, expected)
