"""The actions of the Compile and Packages tabs. Each yields log lines."""

import os
from collections.abc import Iterator
from typing import Any

import h3_aoti
from h3_core import Model
from h3_engine.errors import InputError
from h3_studio.workers.executor import Executor


def build_package(model: Model, executor: Executor, should_upload: bool, replace: bool) -> Iterator[str]:
    if should_upload:
        _require_package_repo()  # fail before the build spends minutes of quota
    yield f"Building {model.package_key}"
    yield from executor.compile_package()
    model.use_package()  # the executor may have built it in another process
    yield from _format_measurements(h3_aoti.read_manifest(model.package_dir) or {})
    if should_upload:
        yield from upload_package(model, replace)
    else:
        yield _format_package_status(model)


def upload_package(model: Model, replace: bool) -> Iterator[str]:
    _require_package_repo()
    if not model.package_dir.is_dir():
        raise InputError("No package has been built here; build one first.")
    yield f"Uploaded to {h3_aoti.upload(model.package_dir, model.package_key, replace)}"
    model.use_package()
    yield _format_package_status(model)


def list_packages(model: Model) -> Iterator[str]:
    yield model.package.status()
    yield f"This machine's key: {model.package_key}"
    keys = h3_aoti.list_keys(model.packages_directory)
    yield f"Packages in {os.environ.get('H3_AOTI_REPO') or 'the local cache'}: {len(keys)}"
    for key in keys:
        yield f"  {key}" + ("  (in use)" if model.package.patched and key == model.package.key else "")
    if model.package.manifest:
        yield from _format_measurements(model.package.manifest)


def _format_measurements(manifest: dict[str, Any]) -> Iterator[str]:
    yield f"Measured on {manifest['hardware']}:"
    for name, stack in manifest["stacks"].items():
        max_error = max(check["error"] for check in stack["checks"])
        longest = max(stack["checks"], key=lambda check: check["rows"])
        yield (
            f"  {name}: largest error {max_error:.1e} (limit {stack['tolerance']:.1e}); at {longest['rows']:,} tokens "
            f"{longest['compiled_ms']:.2f} ms compiled, {longest['uncompiled_ms']:.2f} ms uncompiled; "
            f"built in {sum(stack['seconds'].values()):.0f} s"
        )


def _require_package_repo() -> None:
    if not os.environ.get("H3_AOTI_REPO", "").strip():
        raise InputError("H3_AOTI_REPO is not set; set it to the repo that should hold the packages.")


def _format_package_status(model: Model) -> str:
    if not model.package.patched:
        return f"{model.package.status()} With H3_AOTI_REPO set, a package is used once it is uploaded there."
    # Ignore the notes: calibration adds its rates to them after the package has been loaded.
    loaded, built = model.package.manifest or {}, h3_aoti.read_manifest(model.package_dir) or {}
    if loaded | {"notes": None} != built | {"notes": None}:
        return "The earlier package stays in use until a restart."
    return model.package.status()
