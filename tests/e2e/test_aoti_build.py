"""Building, verifying and reusing packages of toy blocks."""

import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from platform import machine

import psutil
import pytest
import torch

import h3_aoti
from h3_aoti import PackageError
from spaces_constant_binding_patch import Package
from tests.support.package_fixtures import BUILD_LOG
from tests.support.toy_blocks import (
    ARCHIVE,
    DivergentBlock,
    assert_matches_uncompiled,
    make_quantized_stack,
    make_toy_inputs,
    make_toy_stack,
)

pytestmark = pytest.mark.usefixtures("isolated_inference")


def test_manifest_records_checks_and_constants(toy_repo, toy_package):
    manifest = h3_aoti.read_manifest(toy_package)
    entry = manifest["stacks"]["transformer_blocks"]
    assert [(check["rows"], check["variant"]) for check in entry["checks"]] == [(2, 0), (333, 1), (4096, 2), (2, 3)]
    assert max(check["error"] for check in entry["checks"]) < 1e-5
    assert min(check[key] for check in entry["checks"] for key in ("compiled_ms", "uncompiled_ms")) > 0
    assert set(entry["constants"]) == {"up.weight", "up.bias", "down", "gain", "unregistered"}
    assert entry["unused"] == ["unused"]
    assert manifest["notes"] == {"tile": 128}
    assert min(entry["seconds"]["export"], entry["seconds"]["compile"], manifest["seconds"]["verify"]) > 0
    assert toy_repo.with_name(BUILD_LOG).read_text().count(" ms compiled") == 8


def test_stacks_compile_in_one_batch(toy_repo):
    assert "Exporting and compiling transformer_blocks, decoder_blocks\n" in toy_repo.with_name(BUILD_LOG).read_text()


def test_only_stale_stack_is_rebuilt(toy_package, toy_package_copy):
    stacks, prepared = [make_toy_stack(signature="edited"), make_quantized_stack()], []

    def prepare(stack, device):
        prepared.append(stack.name)
        return stack.blocks[0], {"config": 1}

    log = "\n".join(h3_aoti.build(stacks, toy_package_copy.parent, "cpu", reuse=True, prepare=prepare))
    old, new = (h3_aoti.read_manifest(path)["stacks"] for path in (toy_package, toy_package_copy))
    assert prepared == ["transformer_blocks"]
    assert "it is stale" in log
    assert new["decoder_blocks"] == old["decoder_blocks"]
    assert new["transformer_blocks"]["notes"] == {"config": 1}
    assert len(new["transformer_blocks"]["checks"]) == 4
    h3_aoti.patch_blocks(stacks, toy_package_copy)
    for stack in stacks:
        assert_matches_uncompiled(stack.blocks[0], make_toy_inputs(64))
    assert h3_aoti.state(stacks).usage() == h3_aoti.Usage(2, ())


def test_current_package_compiles_nothing(toy_package, toy_package_copy):
    lines = list(h3_aoti.build([make_toy_stack(), make_quantized_stack()], toy_package_copy.parent, "cpu", reuse=True))
    assert lines[:-1] == ["transformer_blocks: up to date", "decoder_blocks: up to date"]
    assert h3_aoti.read_manifest(toy_package_copy)["fingerprint"] == h3_aoti.read_manifest(toy_package)["fingerprint"]


@pytest.mark.parametrize("filename", [ARCHIVE, "manifest.json"])
def test_corrupt_file_is_not_reused(toy_package_copy, filename):
    (toy_package_copy / filename).write_bytes(b"{")
    lines = h3_aoti.build([make_toy_stack()], toy_package_copy.parent, "cpu", reuse=True)
    assert "cannot reuse" in next(lines)
    lines.close()


def test_current_stack_is_rebuilt_by_default(toy_package_copy):
    lines = h3_aoti.build([make_toy_stack()], toy_package_copy.parent, "cpu")
    assert "prepared" in next(lines)
    lines.close()


def test_failed_verification_keeps_old_package(toy_package, toy_package_copy, monkeypatch):
    def copy_toy_archive(exported, path, *_, **__):  # what compiling a DivergentBlock gives, without the C++ build
        path.parent.mkdir(parents=True)
        return Package(shutil.copy(toy_package / ARCHIVE, path))

    monkeypatch.setattr(h3_aoti, "compile_archive", copy_toy_archive)
    block, manifest = DivergentBlock(), h3_aoti.read_manifest(toy_package_copy)
    weights = {name: tensor.clone() for name, tensor in block.state_dict().items()}
    with pytest.raises(PackageError, match="against the uncompiled block"):
        list(h3_aoti.build([make_toy_stack(blocks=[block])], toy_package_copy.parent, "cpu"))
    assert list(toy_package_copy.parent.iterdir()) == [toy_package_copy]
    assert (toy_package_copy / ARCHIVE).read_bytes() == (toy_package / ARCHIVE).read_bytes()
    assert h3_aoti.read_manifest(toy_package_copy) == manifest
    torch.testing.assert_close(block.state_dict(), weights, rtol=0, atol=0)


def test_failed_worker_stops_parallel_build(tmp_path):
    broken = replace(make_toy_stack(), name="broken", dims=())
    children = set(psutil.Process().children())
    with pytest.raises(PackageError, match=r"(?s)exited with code 1.*Traceback"):
        list(h3_aoti.build([broken, make_toy_stack()], tmp_path, "cpu", max_workers=2))
    assert set(psutil.Process().children()) <= children
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(machine() != "x86_64" or sys.platform != "linux", reason="checks x86 Linux flags")
def test_library_is_portable(toy_package, tmp_path):
    with zipfile.ZipFile(toy_package / ARCHIVE) as archive:
        archive.extractall(tmp_path)
    commands = next(tmp_path.rglob("*.wrapper.cpp")).read_text().partition("// Compile cmd")[2]
    assert "-march=x86-64-v3" in commands
    assert "-march=native" not in commands
    assert "-mavx512" not in commands
    headers = subprocess.check_output(["readelf", "-lW", next(tmp_path.rglob("*.so"))], text=True)
    (stack_header,) = (line.split() for line in headers.splitlines() if "GNU_STACK" in line)
    assert stack_header[-2] == "RW"
