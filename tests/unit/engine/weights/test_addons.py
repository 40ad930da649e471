import gzip
import hashlib
import json
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from safetensors.torch import load_file, save_file

from h3_engine.errors import CheckpointError
from h3_engine.model.addons import create_empty_addon
from h3_engine.settings import Precision
from h3_engine.weights.addons import PUBLISHED_SOURCES, HubSource, UrlSource, cache_addon, find_addon_source
from h3_engine.weights.configs import get_released_configs
from h3_engine.weights.conversion.addon_tensors import match_tensors
from tests.support.addons import TAEH3_PATH, make_addon_tensors, write_addon_file
from tests.support.measures import compute_relative_error
from tests.support.single_files import quantize_layers, write_single_file


@pytest.fixture
def convert(checkpoint, settings, tmp_path):
    def convert(name, source):
        extra_tensors = {"time_table": torch.zeros(1025, 8)} if name == "pixel_head" else None
        return cache_addon(name, source, checkpoint, replace(settings, cache=tmp_path / "cache"), extra_tensors)

    return convert


@pytest.mark.parametrize(
    ("name", "listing"),
    [("light_decoder", "minimax_h3_sol_vae_int8_convrot"), ("upscaler", "minimax_h3_latent_upscaler_3d_conv_v1_bf16")],
)
def test_real_tensor_listings_match(shared_data, name, listing):
    entries = json.loads(gzip.decompress((shared_data / f"real/tensor-listings/{listing}.json.gz").read_bytes()))
    shapes = {key: tuple(entry[1]) for key, entry in entries.items() if key != "__metadata__"}
    file_keys = match_tensors(name, create_empty_addon(name, get_released_configs(), Precision.INT8), shapes, listing)
    assert len(file_keys) == {"light_decoder": 297, "upscaler": 322}[name]


def test_tiny_decoder_pin_is_the_real_file(shared_data):
    content = (shared_data / TAEH3_PATH).read_bytes()
    assert PUBLISHED_SOURCES["tiny_decoder"][1:] == (len(content), hashlib.sha256(content).hexdigest())


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("light_decoder", "blocks.1.attn.to_qkv.bias"),
        ("pixel_head", "dwd_pixel_refiner.first_frame_proj_out.weight"),
        ("tiny_decoder", "decoder.13.conv.weight"),
        ("upscaler", "out_blocks.1.dwconv.weight"),
    ],
)
def test_wrong_tensors_are_refused_by_name(checkpoint, convert, tmp_path, name, key):
    tensors, short_key = make_addon_tensors(name, checkpoint.configs), key.removeprefix("dwd_pixel_refiner.")
    for index, (faulty, message) in enumerate(
        [
            ({each: tensor for each, tensor in tensors.items() if each != key}, f"lacks the tensor {short_key} "),
            (tensors | {f"{key}2": torch.zeros(1)}, f"has the tensor .*{short_key}2"),
            (tensors | {key: tensors[key][1:].clone()}, f"{key} in .* has the shape"),
        ]
    ):
        save_file(faulty, path := tmp_path / f"{index}.safetensors")
        with pytest.raises(CheckpointError, match=message):
            convert(name, path)


def test_int8_repack_of_the_light_decoder_loads(checkpoint, convert, tmp_path):
    tensors = make_addon_tensors("light_decoder", checkpoint.configs)
    repack = {
        key if key.startswith("post_") else f"decoder.{key.replace('blocks.', 'transformer_blocks.')}": tensor
        for key, tensor in tensors.items()
    }
    repack = quantize_layers(repack, {r".*to_qkv": "int8"})[0] | {"encoder.conv_in.bias": torch.zeros(4)}
    sources = (
        write_single_file(tmp_path / "repack.safetensors", repack),
        write_addon_file(tmp_path, "light_decoder", checkpoint.configs),
    )
    actual, expected = (load_file(convert("light_decoder", source).path) for source in sources)
    assert 0 < max(compute_relative_error(actual[key], expected[key]) for key in expected) < 0.02


def test_hub_download_is_converted_once_and_deleted(checkpoint, convert, hub, tmp_path):
    content = write_addon_file(tmp_path, "upscaler", checkpoint.configs).read_bytes()
    hub.add_repo("owner/upscaler", {"v1/weights.safetensors": content})
    source = HubSource("owner/upscaler", "main", "v1/weights.safetensors")
    addon, request_count = convert("upscaler", source), len(hub.requests)
    assert convert("upscaler", source) == addon
    assert len(hub.requests) == request_count
    assert list((tmp_path / "cache").rglob("*.safetensors")) == [addon.path]
    with pytest.raises(CheckpointError, match=r"no such revision; download weights\.safetensors .* H3_UPSCALER_FILE"):
        convert("upscaler", source._replace(revision="0" * 40))


def test_url_download_is_verified(checkpoint, convert, tmp_path):
    path = write_addon_file(tmp_path, "upscaler", checkpoint.configs)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        source = UrlSource(url, path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())
        with pytest.raises(CheckpointError, match="does not match its SHA-256"):
            convert("upscaler", source._replace(sha256="0" * 64))
        with pytest.raises(CheckpointError, match="could not be downloaded"):
            convert("upscaler", source._replace(url=f"{url}.missing"))
        assert convert("upscaler", source).path.is_file()
        server.shutdown()


def test_published_addons_apply_only_to_the_released_vae(checkpoint, settings, tmp_path):
    released = replace(checkpoint, configs=get_released_configs())
    assert find_addon_source("light_decoder", checkpoint, settings) is None
    assert find_addon_source("light_decoder", released, settings) == PUBLISHED_SOURCES["light_decoder"]
    assert find_addon_source("light_decoder", released, replace(settings, light_decoder_file=tmp_path)) == tmp_path
