"""Compiled packages, each built once per test run. Copy one before modifying it."""

import json
import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.support.cache import REPO_ROOT, build_once

RELEASED_MANIFEST = REPO_ROOT / "tests/data/release_0_1/package_manifest.json"
BUILD_LOG = "build.log"


@contextmanager
def isolate_inference():
    """Disable autograd and hide the H3_* variables."""
    import torch

    inherited = {name: value for name, value in os.environ.items() if not name.startswith("H3_")}
    with torch.no_grad(), mock.patch.dict(os.environ, inherited, clear=True):
        yield


@pytest.fixture
def isolated_inference():
    with isolate_inference():
        yield


def edit_manifest(package_dir, **changes):
    path = package_dir / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def install_released_manifest(model):
    """Put a manifest that the release wrote at `model.package_dir`, as if for this version of torch."""
    model.package_dir.mkdir(parents=True)
    shutil.copy(RELEASED_MANIFEST, model.package_dir / "manifest.json")
    edit_manifest(model.package_dir, runtime=f"{model.package_key.split('/')[1]}/cpu")


def get_miniature_build():
    """Return a cache directory with the miniature's full int8 package, built over a stale one, and BUILD_LOG."""
    import h3_core
    from tests.support.checkpoints import make_settings

    def build(directory):
        with isolate_inference():
            model = h3_core.load(make_settings(directory, quant="int8"), compiled=False)
            install_released_manifest(model)
            (directory / BUILD_LOG).write_text("\n".join(h3_core.build_package(model)))

    return build_once("miniature-package", build)


def copy_miniature_package(cache_directory, stale=()):
    """Copy the miniature's package to `cache_directory`/packages, without the archives of the stacks in `stale`."""
    repo = shutil.copytree(get_miniature_build() / "packages", cache_directory / "packages")
    for name in stale:
        (archive,) = repo.rglob(f"{name}/package.pt2")
        archive.unlink()
    return repo


@pytest.fixture(scope="session")
def toy_repo():
    """A local repo with both toy stacks, compiled in parallel. BUILD_LOG is beside it."""
    import h3_aoti
    from tests.support.toy_blocks import make_quantized_stack, make_toy_stack

    def build(directory):
        with isolate_inference():
            stacks, destination = [make_toy_stack(), make_quantized_stack()], directory / "repo" / key
            lines = h3_aoti.build(stacks, destination, "cpu", {"tile": 128}, max_workers=2)
            (directory / BUILD_LOG).write_text("\n".join(lines))

    with isolate_inference():
        key = h3_aoti.artifact_key("toy")
    return build_once("toy-package", build) / "repo"


@pytest.fixture(scope="session")
def toy_package(toy_repo):
    (manifest,) = toy_repo.rglob("manifest.json")
    return manifest.parent


@pytest.fixture
def toy_package_copy(toy_repo, toy_package, tmp_path):
    """A copy of `toy_package` in the repo `tmp_path / "repo"`."""
    return shutil.copytree(toy_package, tmp_path / "repo" / toy_package.relative_to(toy_repo))


@pytest.fixture(scope="session")
def stock_package():
    """The package of diffusers' block for the miniature, in a local repo at `parents[4]`."""
    import h3_aoti
    from tests.support.checkpoints import load_reference_pipeline

    def build(directory):
        exported = h3_aoti.export_block(load_reference_pipeline(), 32, 32, 124, "A fox.")
        h3_aoti.compile_and_save(exported, directory / h3_aoti.artifact_key())

    with isolate_inference():
        return build_once("stock-package", build) / h3_aoti.artifact_key() / "package"
