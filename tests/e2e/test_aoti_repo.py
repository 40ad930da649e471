"""Uploading and downloading packages, and deciding whether to use one."""

import multiprocessing
import shutil

import pytest

import h3_aoti
from h3_aoti import PackageError
from tests.support.hub import READ_TOKEN, WRITE_TOKEN
from tests.support.package_fixtures import edit_manifest
from tests.support.toy_blocks import (
    ARCHIVE,
    ToyBlock,
    assert_matches_uncompiled,
    make_quantized_stack,
    make_toy_inputs,
    make_toy_stack,
)

REPO = "owner/packages"


@pytest.fixture(autouse=True)
def repo_variable(isolated_inference, monkeypatch):
    monkeypatch.setenv("H3_AOTI_REPO", REPO)


@pytest.fixture
def hub_token():
    return WRITE_TOKEN


@pytest.fixture
def key():
    return h3_aoti.artifact_key("toy")


@pytest.fixture(params=["dataset", "model"])
def repo_type(request, monkeypatch):
    if request.param != "dataset":
        monkeypatch.setenv("H3_AOTI_REPO_TYPE", request.param)
    return request.param


def test_upload_is_one_private_commit(hub, toy_package, key, repo_type):
    h3_aoti.upload(toy_package, key)
    assert hub.repos[repo_type, REPO].private
    assert len(hub.repos[repo_type, REPO].commits) == 2  # the empty repo, and the upload


def test_load_downloads_only_its_key(hub, toy_package, key, repo_type, monkeypatch):
    keys = [key.replace("toy", "other"), key]
    for uploaded_key in keys:
        h3_aoti.upload(toy_package, uploaded_key)
    assert h3_aoti.list_keys() == keys

    stacks = [make_toy_stack(seed=2), make_quantized_stack(seed=2)]
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert h3_aoti.maybe_load(stacks, "toy")
    assert hub.get_downloaded_paths()
    assert all(path.startswith(f"{key}/package/") for path in hub.get_downloaded_paths())
    for stack in stacks:
        assert_matches_uncompiled(stack.blocks[2], make_toy_inputs(64, 0))
    assert h3_aoti.state(stacks).usage() == h3_aoti.Usage(2, ())
    assert h3_aoti.status() == f"Compiled blocks: {key}."


def test_second_load_is_noop(hub, toy_repo):
    hub.add_repo(REPO, toy_repo, "dataset")
    stacks = [make_toy_stack()]
    assert h3_aoti.maybe_load(stacks, "toy")
    request_count, forward = len(hub.requests), stacks[0].blocks[0].forward
    assert h3_aoti.maybe_load(stacks, "toy")
    assert len(hub.requests) == request_count
    assert stacks[0].blocks[0].forward is forward


@pytest.mark.parametrize("is_local", [False, True])
def test_other_fingerprint_requires_replace(hub, key, toy_package, toy_package_copy, is_local, tmp_path, monkeypatch):
    if is_local:
        monkeypatch.setenv("H3_AOTI_REPO", str(tmp_path / "published"))
    for _ in range(2):
        h3_aoti.upload(toy_package, key)
    entry = h3_aoti.read_manifest(toy_package)["stacks"]["transformer_blocks"]
    shutil.rmtree(toy_package_copy / "submodules/decoder_blocks")
    edit_manifest(toy_package_copy, fingerprint="another", stacks={"transformer_blocks": entry})
    with pytest.raises(PackageError, match="another fingerprint"):
        h3_aoti.upload(toy_package_copy, key)
    h3_aoti.upload(toy_package_copy, key, replace=True)
    repo = hub.add_repo("owner/copy", tmp_path / "published") if is_local else hub.repos["dataset", REPO]
    assert set(repo.files) == {f"{key}/package/manifest.json", f"{key}/package/{ARCHIVE}"}
    assert h3_aoti.list_keys() == [key]


def test_pinned_revision_ignores_later_commits(hub, toy_repo, monkeypatch):
    repo = hub.add_repo(REPO, toy_repo, "dataset")
    revision = repo.refs["main"]
    repo.commit({"README.md": b""})
    assert not h3_aoti.maybe_load([make_toy_stack()], "toy")
    monkeypatch.setenv("H3_AOTI_REVISION", revision)
    assert h3_aoti.maybe_load([make_toy_stack()], "toy")


@pytest.mark.parametrize(("token", "message"), [("", "Set HF_TOKEN"), (READ_TOKEN, "403")])
def test_upload_requires_write_token(hub, toy_package, key, token, message, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(PackageError, match=message):
        h3_aoti.upload(toy_package, key)
    assert not hub.repos


def test_upload_rejects_other_runtime(hub, toy_package):
    with pytest.raises(PackageError, match="does not belong"):
        h3_aoti.upload(toy_package, "toy/torch1.0/sm120/dynamic")
    assert not hub.requests


def test_upload_rejects_corrupt_archive(hub, toy_package_copy, key):
    (toy_package_copy / ARCHIVE).write_bytes(b"")
    with pytest.raises(PackageError, match="not a readable package"):
        h3_aoti.upload(toy_package_copy, key)
    assert not hub.requests


def test_upload_rejects_unverified_package(hub, toy_package_copy, key):
    (toy_package_copy / "manifest.json").unlink()
    with pytest.raises(PackageError, match="never verified"):
        h3_aoti.upload(toy_package_copy, key)
    assert not hub.requests


def test_upload_rejected_in_zerogpu_worker(hub, toy_package, key, monkeypatch):
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.raises(PackageError, match="GPU time"):
        h3_aoti.upload(toy_package, key)
    assert not hub.requests


def test_disabled_mode_skips_hub(hub, toy_repo, monkeypatch):
    monkeypatch.setenv("H3_AOTI", "0")
    assert not h3_aoti.maybe_load([make_toy_stack()], "toy", toy_repo)
    assert h3_aoti.status() == "Uncompiled: H3_AOTI is 0."
    assert not hub.requests


def test_unset_repo_uses_only_fallback(hub, toy_repo, monkeypatch):
    monkeypatch.delenv("H3_AOTI_REPO")
    stacks = [make_toy_stack()]
    assert not h3_aoti.maybe_load(stacks, "toy")
    assert h3_aoti.maybe_load([make_toy_stack()], "toy", toy_repo)
    assert "H3_AOTI_REPO is not set" in h3_aoti.state(stacks).usage().reasons[0]
    assert not hub.requests


def test_repo_variable_overrides_fallback(hub, toy_repo):
    assert not h3_aoti.maybe_load([make_toy_stack()], "toy", toy_repo)
    assert "Repository Not Found" in h3_aoti.status()


def widen_length_range(package):
    stacks = h3_aoti.read_manifest(package)["stacks"]
    stacks["transformer_blocks"]["ranges"]["rows"] = [0, None]
    edit_manifest(package, stacks=stacks)


def set_unknown_compression(package):
    content = bytearray((package / ARCHIVE).read_bytes())
    content[content.rindex(b"PK\x01\x02") + 10] = 99
    (package / ARCHIVE).write_bytes(content)


# Both are keyed by the expected error message.
CORRUPTIONS = {
    "changed after the build": widen_length_range,
    "compression method": set_unknown_compression,
    "does not have it": shutil.rmtree,
    "not a readable package": lambda package: (package / ARCHIVE).write_bytes((package / ARCHIVE).read_bytes()[:-999]),
    "does not match the SHA-256": lambda package: shutil.copy(
        package / "submodules/decoder_blocks/package.pt2", package / ARCHIVE
    ),
    "no manifest": lambda package: (package / "manifest.json").unlink(),
    "corrupt .JSON": lambda package: (package / "manifest.json").write_text("{"),
    "corrupt .TypeError": lambda package: edit_manifest(package, stacks=None),
    "has version 2": lambda package: edit_manifest(package, version=2),
    "built for torch1.0/cpu": lambda package: edit_manifest(package, runtime="torch1.0/cpu"),
}
MISMATCHED_STACKS = {
    "stale": lambda: make_toy_stack(signature="edited"),
    "has no conditioner_layers": lambda: make_toy_stack(name="conditioner_layers"),
    r"is float32 \[32, 16\] in the block": lambda: make_toy_stack(blocks=[ToyBlock(), ToyBlock(32)]),
}


@pytest.mark.parametrize("reason", [*CORRUPTIONS, *MISMATCHED_STACKS])
def test_unusable_package_raises_only_if_required(reason, toy_package_copy, key, tmp_path, monkeypatch):
    monkeypatch.setenv("H3_AOTI_REPO", str(tmp_path / "repo"))
    if reason in CORRUPTIONS:
        CORRUPTIONS[reason](toy_package_copy)
    stacks = [make_quantized_stack(), MISMATCHED_STACKS.get(reason, make_toy_stack)()]
    assert not h3_aoti.maybe_load(stacks, "toy")
    assert not any("forward" in vars(block) for stack in stacks for block in stack.blocks)
    monkeypatch.setenv("H3_AOTI", "1")
    with pytest.raises(PackageError, match=f"{key}.*{reason}.*h3 compile") as raised:
        h3_aoti.maybe_load(stacks, "toy")
    assert h3_aoti.state(stacks).reason in str(raised.value)
    assert h3_aoti.status().startswith("Uncompiled: no usable package")


@pytest.mark.parametrize("notes", [None, [1], "text"])
def test_invalid_notes_are_ignored(notes, toy_package_copy):
    edit_manifest(toy_package_copy, notes=notes)
    h3_aoti.patch_blocks(stacks := [make_toy_stack()], toy_package_copy)
    assert h3_aoti.state(stacks).manifest["notes"] == {}
