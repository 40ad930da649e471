"""Converting local and Hub checkpoints into a store: results, resumption and invalid sources."""

import json
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.conversion import estimate_disk_usage
from benchmarks.synthetic_weights import write_random_checkpoint
from h3_engine.errors import CheckpointError
from h3_engine.settings import Precision
from h3_engine.weights.conversion import converter, execution
from h3_engine.weights.conversion.converter import get_store_directory
from h3_engine.weights.conversion.execution import DOWNLOAD_DIRECTORY
from h3_engine.weights.load import load_weights
from h3_engine.weights.source import open_checkpoint
from tests.support.checkpoints import get_miniature_directory, make_settings
from tests.support.disk import limit_file_size
from tests.support.stores import (
    ConversionInterruptedError,
    assert_converted_from,
    edit_json,
    get_weight_downloads,
    interrupt_after,
    list_converted_files,
    load_released_tensors,
    open_and_convert,
    open_and_load,
    read_directory,
    truncate_file,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("report_every_file")]


@pytest.mark.parametrize("precision", [Precision.FP32, Precision.NVFP4])  # nvfp4 uses int8 in the other components
def test_store_matches_in_memory_conversion(precision):
    weights = open_and_load(make_settings(quant=precision))
    assert_converted_from(weights, get_miniature_directory(), precision)
    parameters = [x for component in weights.components.values() for x in component.parameters()]
    assert not any(x.is_meta or x.requires_grad for x in parameters)


def test_released_tensor_names_and_disk_usage(tmp_path, shared_data):
    directory = shutil.copytree(
        shared_data / "checkpoint",
        tmp_path / "released",
        ignore=lambda *_: ["transformer_ref"],
        copy_function=shutil.copyfile,
    )
    directory.chmod(0o700)
    (directory / "transformer_ref").symlink_to("transformer")  # the data has one index for both
    disk = estimate_disk_usage(open_checkpoint(make_settings(model_repo=directory)), Precision.INT8)
    indexes = [json.loads(path.read_text()) for path in directory.glob("*/*.index.json")]
    indexed_bytes = sum(index["metadata"]["total_size"] for index in indexes)
    assert disk["released"] - indexed_bytes == 605_306_340  # the audio VAE, which has no index
    assert 70e9 < disk["store"] < disk["peak"] < 100e9


def test_hub_shards_are_downloaded_once_and_deleted(hub, hub_source_settings):
    checkpoint = open_checkpoint(hub_source_settings)
    repo = hub.repos["model", hub_source_settings.model_repo]
    repo.commit({path: content[:-4] + bytes(4) for path, content in repo.files.items()})  # newer than the pin
    download_directory = get_store_directory(checkpoint, hub_source_settings) / DOWNLOAD_DIRECTORY
    shard_counts = []

    def count_shards(line):
        shard_counts.append(len(list(download_directory.rglob("*.safetensors"))))

    weights = load_weights(checkpoint, hub_source_settings, count_shards)
    assert_converted_from(weights, get_miniature_directory())
    assert len(get_weight_downloads(hub)) == len(set(get_weight_downloads(hub))) > 2 * max(shard_counts)
    assert not download_directory.exists()
    assert not list(Path(os.environ["HF_HOME"]).rglob("*.safetensors"))

    hub.requests.clear()
    assert open_and_load(hub_source_settings, interrupt_after(1)).store == weights.store
    assert not hub.requests


def test_interrupted_conversion_repeats_no_file(hub_source_settings):
    for _ in range(4):
        with pytest.raises(ConversionInterruptedError):
            open_and_convert(hub_source_settings, interrupt_after(17))
    lines = []
    weights = open_and_load(hub_source_settings, lines.append)
    assert 4 * 17 + len(list_converted_files(lines)) == len(list(weights.store.rglob("*.safetensors")))
    assert_converted_from(weights, get_miniature_directory())


def test_progress_is_rate_limited_but_reports_last_file(local_source_settings, monkeypatch):
    monkeypatch.setattr(execution, "PROGRESS_INTERVAL_SECONDS", 3600)
    lines = []
    file_count = len(list(open_and_convert(local_source_settings, lines.append).rglob("*.safetensors")))
    announcement, last_line = lines
    assert announcement.startswith("Converting text_encoder, transformer, transformer_ref, vae, audio_vae on the CPU: ")
    assert re.fullmatch(
        rf"Converted {file_count} of {file_count}: audio_vae/outer \|#+\| (\S+MB) of \1, 00:00 left", last_line
    )


# The first fails while writing the VAE's store file, the second while downloading the text encoder's second shard.
@pytest.mark.parametrize("fixture_name", ["local_source_settings", "hub_source_settings"])
def test_full_disk_is_reported_and_resumable(request, fixture_name):
    settings = request.getfixturevalue(fixture_name)
    with pytest.raises(CheckpointError, match="disk is full"), limit_file_size(990_000):
        open_and_convert(settings)
    assert_converted_from(open_and_load(settings), get_miniature_directory())


def test_small_disk_is_rejected_before_download(hub, hub_source_settings, monkeypatch):
    usage = shutil.disk_usage(hub_source_settings.cache)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(CheckpointError, match="H3_CACHE"):
        open_and_convert(hub_source_settings)
    assert not get_weight_downloads(hub)


def test_concurrent_conversion_waits_for_lock(local_source_settings):
    is_waiting, second_lines, futures = threading.Event(), [], []

    def record_second_line(line):
        second_lines.append(line)
        is_waiting.set()

    with ThreadPoolExecutor(1) as pool:

        def start_second_conversion(line):
            if not futures:
                futures.append(pool.submit(open_and_convert, local_source_settings, record_second_line))
                assert is_waiting.wait(20)

        assert open_and_convert(local_source_settings, start_second_conversion) == futures[0].result()
    assert len(second_lines) == 1
    assert "Waiting" in second_lines[0]


def test_store_tracks_source_changes(tmp_path, source_directory, local_source_settings):
    original_source = read_directory(source_directory)
    store = open_and_convert(local_source_settings)
    assert read_directory(source_directory) == original_source

    omitted = dict.fromkeys(["text_encoder", "vae", "audio_vae", "transformer_ref"])
    other = write_random_checkpoint(tmp_path / "other", 5, omitted)
    for shard in source_directory.glob("transformer/*.safetensors"):  # same names, sizes and mtimes
        stat = shard.stat()
        shutil.copyfile(other / "transformer" / shard.name, shard)
        os.utime(shard, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    shutil.rmtree(source_directory / "transformer_ref")
    edit_json(source_directory / "scheduler/scheduler_config.json", shift=5.0)
    truncate_file(store / "vae/block-01.safetensors")
    lines = []
    assert_converted_from(open_and_load(local_source_settings, lines.append), source_directory)
    assert {name.split("/")[0] for name in list_converted_files(lines)} == {"transformer", "vae"}
    store_checkpoint = open_checkpoint(make_settings(model_repo=store))
    assert store_checkpoint.video_shift == 5
    assert "transformer_ref" not in store_checkpoint.configs


def test_incomplete_source_leaves_store_unchanged(source_directory, local_source_settings):
    store = open_and_convert(local_source_settings)
    original_store = read_directory(store)
    next(source_directory.glob("text_encoder/*.safetensors")).unlink()
    with pytest.raises(CheckpointError, match="incomplete"):
        open_and_convert(local_source_settings)
    assert read_directory(store) == original_store


def test_source_modified_during_conversion_is_rejected(source_directory, local_source_settings):
    with pytest.raises(CheckpointError, match="changed while"):
        open_and_convert(local_source_settings, lambda line: os.utime(next(source_directory.glob("vae/*.safetensors"))))
    assert not list(local_source_settings.cache.glob("stores/*/store.json"))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda tensors: tensors.pop("proj_out.bias"), "lacks the tensor proj_out.bias"),
        (lambda tensors: tensors.update({"pdd.weight": torch.ones(2)}), "pdd.weight, which would be ignored"),
        (lambda tensors: tensors.update({"proj_out.bias": torch.ones(7)}), "proj_out.bias .* shape"),
        (lambda tensors: tensors.update({"transformer_blocks.0.attn.to_k.weight": torch.ones(2, 2)}), "cannot be"),
        (lambda tensors: tensors["transformer_blocks.1.ff.net.2.weight"][3].fill_(torch.nan), "not finite"),
        (lambda tensors: tensors.update({"proj_in.weight": tensors["proj_in.weight"].char()}), "already quantized"),
    ],
)
def test_invalid_tensor_is_rejected_by_name(source_directory, local_source_settings, monkeypatch, corrupt, message):
    monkeypatch.setattr(converter, "CONVERSION_ORDER", ("transformer",))  # skips the text encoder's 51 files
    tensors = {name: x.clone() for name, x in load_released_tensors(source_directory, "transformer").items()}
    corrupt(tensors)
    for path in source_directory.glob("transformer/diffusion*"):
        path.unlink()
    save_file(tensors, source_directory / "transformer/diffusion_pytorch_model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        open_and_convert(local_source_settings)


def test_truncated_shard_is_rejected_before_conversion(source_directory, local_source_settings):
    truncate_file(next(source_directory.glob("audio_vae/*.safetensors")))
    with pytest.raises(CheckpointError, match="truncated"):
        open_and_convert(local_source_settings, interrupt_after(1))


def test_index_with_outside_path_is_rejected(source_directory, local_source_settings):
    index = next(source_directory.glob("vae/*.index.json"))
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | {"quant_conv.bias": "../x.safetensors"})
    with pytest.raises(CheckpointError, match=r"index\.json of source is corrupt"):
        open_and_convert(local_source_settings)
