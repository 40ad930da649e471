"""Loading a store, both from the cache and as H3_MODEL_REPO."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.synthetic_weights import write_random_checkpoint
from h3_engine.errors import CheckpointError, InputError
from h3_engine.weights.configs import create_empty_reference_model
from h3_engine.weights.source import open_checkpoint
from h3_engine.weights.verification import METADATA_CHECKSUMS_FILE
from tests.support.checkpoints import get_miniature_directory, make_settings
from tests.support.measures import assert_threads_end
from tests.support.stores import (
    assert_converted_from,
    edit_json,
    load_released_tensors,
    open_and_convert,
    open_and_load,
    read_directory,
    sample_fold_request,
    truncate_file,
)


@pytest.fixture
def store(tmp_path, settings):
    return shutil.copytree(open_and_convert(settings), tmp_path / "store")


def test_cpu_components_need_no_offloading(settings):
    weights = open_and_load(settings)
    with weights.on_device("vae", 10**12, then="audio_vae") as component:
        assert component is weights.components["vae"]
        assert not weights.is_offloaded("vae")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_are_memory_mapped(settings):
    weights = open_and_load(settings)
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(weights.store) in line]
    address_ranges = [range(*(int(address, 16) for address in line.split()[0].split("-"))) for line in mappings]
    for parameter in weights.components["transformer"].parameters():
        assert any(parameter.data_ptr() in addresses for addresses in address_ranges)


def test_loading_does_not_initialize_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialized before the fork"))
    with assert_threads_end():
        weights = open_and_load(make_settings(device="cuda"))
    assert all(x.device.type == "cpu" for component in weights.components.values() for x in component.parameters())
    assert weights.offload_manager.device.type == "cuda"


@pytest.mark.slow
def test_checkpoint_with_one_transformer_loads(tmp_path):
    overrides = {"transformer": None, "transformer_ref": {"num_layers": 2}}
    directory = write_random_checkpoint(tmp_path / "source", 3, overrides)
    weights = open_and_load(make_settings(tmp_path / "cache", model_repo=directory))
    assert len(weights.components["transformer_ref"].blocks) == 2
    with pytest.raises(InputError, match="has no transformer"):
        weights.on_device("transformer", 0)


def test_store_as_model_repo_loads_unmodified(store):
    settings, original_store = make_settings(model_repo=store), read_directory(store)
    assert open_checkpoint(settings).kind == "miniature"
    assert_converted_from(open_and_load(settings), get_miniature_directory())
    assert read_directory(store) == original_store


def test_store_rejects_other_precision(store):
    with pytest.raises(CheckpointError, match="set H3_QUANT=fp32"):
        open_checkpoint(make_settings(model_repo=store, quant="int8"))


def test_store_without_origin_rejects_new_fold(store):
    with pytest.raises(CheckpointError, match="--fold-for"):
        open_and_convert(make_settings(model_repo=store), folds=[sample_fold_request(0)])


def replace_with_other_block(path):
    shutil.copy(path.parents[1] / "transformer_ref" / path.name, path)


@pytest.mark.parametrize("corrupt", [truncate_file, Path.unlink, replace_with_other_block])
def test_store_with_invalid_file_is_rejected(store, corrupt):
    corrupt(store / "transformer/block-02.safetensors")
    with pytest.raises(CheckpointError, match="transformer/ of the store"):
        open_and_convert(make_settings(model_repo=store))


def test_store_with_damaged_config_is_rejected(store):
    edit_json(store / "scheduler/scheduler_config.json", shift=13.0)
    with pytest.raises(CheckpointError, match=r"scheduler/scheduler_config\.json of the store .* is damaged"):
        open_and_convert(make_settings(model_repo=store))


def test_store_with_mismatched_config_is_rejected(store):
    (store / METADATA_CHECKSUMS_FILE).unlink()
    edit_json(store / "transformer/config.json", ffn_dim=64)
    with pytest.raises(CheckpointError, match="does not match its config"):
        open_and_load(make_settings(model_repo=store))


@pytest.mark.slow
def test_extra_fold_matches_adapted_modulation(tmp_path):
    overrides = {"transformer": {"time_embed_dim": 256, "num_layers": 2}, "transformer_ref": None}
    directory = write_random_checkpoint(tmp_path / "source", 2, overrides)
    settings = make_settings(tmp_path / "cache", model_repo=directory)
    request, duplicate = (sample_fold_request(0, sizes=(32, 64, 256)) for _ in range(2))
    weights = open_and_load(settings, folds=[request, duplicate])
    ((digest, extra_fold),) = weights.get_extra_folds("transformer").items()
    assert digest == request.digest != sample_fold_request(1).digest
    assert extra_fold.strengths == (0, 2)
    assert 16 < len(extra_fold.basis) <= 96

    released = load_released_tensors(directory, "transformer")
    reference = create_empty_reference_model("transformer", open_checkpoint(settings).configs["transformer"])
    for strength in (0, 0.3, 1, 2):
        merged = {
            f"{name}.weight": released[f"{name}.weight"] + strength * up @ down
            for name, (down, up) in request.deltas.items()
        }
        reference.load_state_dict(released | merged, assign=True)
        embedding = F.silu(reference.time_embedder(reference.time_proj(torch.linspace(0, 1, 23))))
        expected = reference.transformer_blocks[1].adaln_proj.linear(embedding)
        extra_fold_error, base_fold_error = (
            (fold(embedding, 1) - expected).norm() / expected.norm()
            for fold in (extra_fold, weights.components["transformer"].fold)
        )
        assert extra_fold_error < 1e-4
        assert base_fold_error > 1e-2 or strength == 0
