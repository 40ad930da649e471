"""Every tensor in the headers of published files is converted, belongs to one that is, or is unused on purpose."""

import base64
import gzip
import json
import math
from dataclasses import replace

import pytest
import torch

from h3_engine.errors import CheckpointError
from h3_engine.lora.header import read_header
from h3_engine.lora.key_parser import find_adaln_width, find_pairs
from h3_engine.lora.replacements import find_replacements
from h3_engine.settings import Precision
from h3_engine.weights.conversion.tasks import plan_conversion
from h3_engine.weights.single_file.quantization import COMPANION_SUFFIXES
from h3_engine.weights.source import open_checkpoint
from tests.support.checkpoints import make_settings
from tests.support.single_files import encode_format

ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "I8": 1, "U8": 1}
UNUSED_TENSORS = {"rope.inv_freq", "decoder.mask_token", "latents_mean", "latents_std"}
# Most listings have no tensor contents. Each format's JSON has a length of its own.
FORMATS_BY_LENGTH = {
    len(encoded): encoded.numpy().tobytes()
    for encoded in (
        encode_format(format="float8_e4m3fn"),
        encode_format(format="float8_e4m3fn", full_precision_matrix_mult=True),
        encode_format(format="int8_tensorwise", convrot=True, convrot_groupsize=64),
        encode_format(format="int8_tensorwise", convrot=True, convrot_groupsize=256),
        encode_format(format="w6a8_int8", group_size=32, convrot=True, convrot_groupsize=256),
    )
}


def write_sparse_file(listing_path, path, config=None):
    """Write a file with the listed tensors. Only its header, formats and latent statistics take disk space."""
    raw = listing_path.read_bytes()
    listing = json.loads(gzip.decompress(raw) if listing_path.suffix == ".gz" else raw[8:])
    contents = {key: base64.b64decode(value) for key, value in listing.pop("__memsim_data__", {}).items()}
    header, offset = {"__metadata__": listing.pop("__metadata__", None) or {}}, 0
    for key, entry in listing.items():
        dtype, shape = (entry["dtype"], entry["shape"]) if isinstance(entry, dict) else entry[:2]
        size = math.prod(shape) * ITEM_BYTES[dtype]
        header[key], offset = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}, offset + size
        if key.endswith(".comfy_quant") and key not in contents:
            contents[key] = FORMATS_BY_LENGTH[size]
        if key.startswith("latents_"):
            contents[key] = (
                torch.tensor(config[key]).to(torch.half if dtype == "F16" else torch.float).numpy().tobytes()
            )
    header_json = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(header_json).to_bytes(8, "little") + header_json)
        file.truncate(8 + len(header_json) + offset)
        for key, content in contents.items():
            file.seek(8 + len(header_json) + header[key]["data_offsets"][0])
            file.write(content)
    return path


@pytest.fixture(scope="module")
def released_checkpoint(shared_data):
    return open_checkpoint(make_settings(model_repo=shared_data / "checkpoint"))


@pytest.fixture
def plan_real_file(released_checkpoint, shared_data, tmp_path, monkeypatch):
    def plan_real_file(component, listing):
        path = tmp_path / "model.safetensors"
        write_sparse_file(shared_data / "real" / listing, path, released_checkpoint.configs[component])
        monkeypatch.setattr("h3_engine.weights.source._open_model_repo", lambda *_: released_checkpoint)
        checkpoint = open_checkpoint(replace(make_settings(), **{f"{component}_file": str(path)}))
        return checkpoint.files[component], plan_conversion(checkpoint, component, Precision.INT8, tmp_path, "", ())

    return plan_real_file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("component", "listing"),
    [
        ("transformer", "mold-headers/comfy-org-fl2va-pruned-int8-convrot.header"),
        ("transformer", "fizgig-headers/minimax_minimax_dit.json.gz"),
        ("transformer", "tensor-listings/minimax_h3_fl2va_pruned_int8_convrot.json.gz"),
        ("transformer", "tensor-listings/minimax_h3_fl2va_pruned_fp8_scaled.json.gz"),
        ("transformer", "tensor-listings/minimax_h3_fl2va_int8_convrot.json.gz"),
        ("transformer_ref", "fizgig-headers/minimax_minimax_ref_dit.json.gz"),
        ("text_encoder", "fizgig-headers/minimax_minimax_text_encoder.json.gz"),
        ("text_encoder", "tensor-listings/qwen3vl_32b_minimax_h3_int8_convrot.json.gz"),
        ("vae", "fizgig-headers/minimax_minimax_vae.json.gz"),
        ("vae", "tensor-listings/minimax_h3_video_vae_fp16.json.gz"),
        ("vae", "tensor-listings/minimax_original_video_vae.json.gz"),
        ("audio_vae", "fizgig-headers/minimax_minimax_audio_vae.json.gz"),
        ("audio_vae", "tensor-listings/minimax_h3_audio_vae_fp32.json.gz"),
        ("audio_vae", "tensor-listings/minimax_original_audio_vae.json.gz"),
    ],
)
def test_every_tensor_is_accounted_for(plan_real_file, component, listing):
    file, tasks = plan_real_file(component, listing)  # checks each name and shape against diffusers' model
    converted = {file.views[name].key for task in tasks for rule in task.rules for name in rule.source_names}
    for key in file.header.tensors.keys() - converted - UNUSED_TENSORS:
        layer, _, suffix = key.rpartition(".")
        assert suffix in COMPANION_SUFFIXES
        assert f"{layer}.weight" in converted


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("tensor-listings/minimax_h3_fl2va_pruned_w6a8.json.gz", "as 'w6a8_int8', which is not supported"),
        ("mold-headers/fasth3-v2-pruned-int8-convrot.header", "attn.to_gate_compress.weight, which would be ignored"),
    ],
)
def test_other_transformer_formats_are_rejected(plan_real_file, listing, message):
    with pytest.raises(CheckpointError, match=message):
        plan_real_file("transformer", listing)


@pytest.mark.slow
def test_every_lora_tensor_matches_a_layer(released_checkpoint, shared_data, tmp_path):
    patterns = ("mold-headers/*step*", "fizgig-headers/*adapter*", "fizgig-headers/*lora*", "tensor-listings/*lora*")
    listings = [path for pattern in patterns for path in (shared_data / "real").glob(pattern)]
    assert len(listings) == 16
    for listing in listings:
        tensors = read_header(write_sparse_file(listing, tmp_path / "lora.safetensors")).tensors
        pairs = find_pairs(tensors, released_checkpoint.transformer_config)
        assert sum(3 if pair.alpha else 2 for pair in pairs) == len(tensors)
        assert find_adaln_width(pairs) == (2688 if "turbo_lora" in listing.name else None)


def test_every_pi_h3_tensor_is_a_factor_or_a_replacement(released_checkpoint, shared_data, tmp_path):
    listing = shared_data / "real/tensor-listings/pi_h3_1_5_4step_adapter.json.gz"
    header = read_header(write_sparse_file(listing, tmp_path / "adapter.safetensors"))
    config = released_checkpoint.transformer_config
    assert (len(find_pairs(header.tensors, config)), len(header.tensors)) == (150, 300)
    assert len(find_replacements(header.replacements, config)) == 57
