"""The contract with other H3 Spaces: a stock diffusers pipeline, and packages that `spaces` built."""

import json
import shutil

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel

import h3_aoti
from h3_aoti import PackageError
from spaces_constant_binding_patch import Package
from tests.support.checkpoints import get_miniature_directory, load_reference_pipeline
from tests.support.toy_blocks import ARCHIVE, assert_matches_uncompiled

pytestmark = pytest.mark.usefixtures("isolated_inference")


def load_transformer():
    return MiniMaxH3Transformer3DModel.from_pretrained(get_miniature_directory() / "transformer")


def make_arguments(transformer, seq_len, num_timesteps):
    torch.manual_seed(seq_len)
    hidden = torch.randn(1, seq_len, transformer.config.hidden_size)
    temb = torch.randn(num_timesteps, transformer.config.time_embed_dim)
    return hidden, temb, torch.randint(3 * num_timesteps, (seq_len,)), transformer.rope(torch.randn(seq_len, 3))


def sample_latents(pipeline):
    request = {"prompt": "A kite over a field.", "height": 32, "width": 64, "num_frames": 124}
    return pipeline(**request, num_inference_steps=4, generator=torch.Generator().manual_seed(1), output="latents")


@pytest.fixture(scope="module")
def spaces_package(tmp_path_factory):
    """A package that `spaces` built, and its constants' aliases.

    It has five arguments and anonymous constants, from a shallow clone whose `forward` is bound to the original.
    """
    aoti = pytest.importorskip("spaces.zero.torch.aoti")
    directory, transformer = tmp_path_factory.mktemp("spaces"), load_transformer()
    block, seq_len = transformer.transformer_blocks[0], torch.export.Dim.DYNAMIC
    block.forward = block.forward
    shapes = ({1: seq_len}, None, {0: seq_len}, ({0: seq_len}, {0: seq_len}), None)
    with torch.no_grad():
        arguments = (*make_arguments(transformer, 40, 4), None)
        exported = torch.export.export(aoti._shallow_clone_module(block), arguments, dynamic_shapes=shapes)
        options = {"cpp.vec_isa_ok": True, "cpp.simdlen": 256, "aot_inductor.precompile_headers": False}
        files, weights = aoti._aoti_compile(exported, options)
    (directory / ARCHIVE).parent.mkdir(parents=True)
    aoti.package_aoti(str(directory / ARCHIVE), files)
    aliases = {
        fqn: next(name for name, weight in block.named_parameters() if torch.equal(weight, weights.get_weight(fqn)[0]))
        for fqn in weights
    }
    return directory, aliases


@pytest.fixture(params=["manifest", "four arguments", "five arguments and aliases"])
def patched_transformer(request, tmp_path):
    directory = tmp_path / "package"
    if request.param == "five arguments and aliases":
        source, aliases = request.getfixturevalue("spaces_package")
        shutil.copytree(source, directory)
        (directory / ARCHIVE).with_name("constant_aliases.json").write_text(json.dumps(aliases))
    else:
        shutil.copytree(request.getfixturevalue("stock_package"), directory)
    if request.param == "four arguments":
        (directory / "manifest.json").unlink()
    h3_aoti.patch_blocks(transformer := load_transformer(), directory)
    return transformer


def test_export_leaves_block_unmodified():
    pipeline = load_reference_pipeline()
    h3_aoti.export_block(pipeline, 32, 32, 124, "A fox.")
    block = pipeline.transformer.transformer_blocks[0]
    assert "forward" not in vars(block)
    assert not block._forward_pre_hooks


def test_pipeline_latents_match_at_other_size(stock_package, monkeypatch):
    pipeline = load_reference_pipeline()
    expected = sample_latents(pipeline)
    monkeypatch.setenv("H3_AOTI_REPO", str(stock_package.parents[4]))
    monkeypatch.setenv("H3_AOTI", "1")
    assert h3_aoti.maybe_load(pipeline.transformer)
    assert (sample_latents(pipeline) - expected).norm() < 1e-4 * expected.norm()
    num_blocks = len(pipeline.transformer.transformer_blocks)
    assert h3_aoti.state(pipeline.transformer).usage() == h3_aoti.Usage(3 * num_blocks, ())


def test_up_to_four_timesteps_run_compiled(patched_transformer):
    block = patched_transformer.transformer_blocks[-1]
    for num_timesteps in (1, 2, 3, 4):
        assert_matches_uncompiled(block, make_arguments(patched_transformer, 11 * num_timesteps, num_timesteps))
    assert_matches_uncompiled(block, (*make_arguments(patched_transformer, 7, 2), None))
    assert h3_aoti.state(patched_transformer).usage() == h3_aoti.Usage(5, ())


@pytest.mark.parametrize(
    ("num_timesteps", "mask", "reason"),
    [(5, None, "5 timesteps"), (2, torch.eye(7, dtype=torch.bool)[None, None], "6 tensors")],
)
def test_unsupported_call_falls_back(patched_transformer, num_timesteps, mask, reason):
    arguments = (*make_arguments(patched_transformer, 7, num_timesteps), mask)
    assert_matches_uncompiled(patched_transformer.transformer_blocks[-1], arguments)
    usage = h3_aoti.state(patched_transformer).usage()
    assert usage.compiled_calls == 0
    assert reason in usage.reasons[0]


def test_anonymous_constants_without_aliases_raise(spaces_package, monkeypatch):
    directory, _ = spaces_package
    assert any(fqn.startswith("_tensor_constant") for fqn in Package(directory / ARCHIVE).constants)
    monkeypatch.setenv("H3_AOTI", "1")
    h3_aoti.patch_blocks(transformer := load_transformer(), directory)
    with pytest.raises(PackageError, match="no weight for the package's constant _tensor_constant"):
        transformer.transformer_blocks[0](*make_arguments(transformer, 7, 2))


def test_package_without_manifest_is_checked_at_startup(stock_package, tmp_path, monkeypatch):
    directory = shutil.copytree(stock_package, tmp_path / h3_aoti.artifact_key() / "package")
    (directory / "manifest.json").unlink()
    monkeypatch.setenv("H3_AOTI_REPO", str(tmp_path))
    assert not h3_aoti.maybe_load(load_transformer().bfloat16())
    assert "is bfloat16" in h3_aoti.status()
    assert h3_aoti.maybe_load(load_transformer())
    assert "no manifest" in h3_aoti.status()


def test_spaces_loader_runs_package(stock_package):
    aoti = pytest.importorskip("spaces.zero.torch.aoti")
    transformer = load_transformer()
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
        aoti.aoti_load_from_package_dir(transformer, stock_package)
        assert_matches_uncompiled(transformer.transformer_blocks[-1], make_arguments(transformer, 21, 4))
