"""Runs the deployed files in new processes: as a Space, from a wheel, and through the compile Job's script."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from h3_engine.settings import read_settings
from h3_studio.cli import main
from h3_studio.deploy.bundle import collect_product_files
from h3_studio.deploy.compile_job import start_compile_job
from tests.support.deployment import SPACE, get_shared_checkout

IMPORT_APP = """
import os
import app
from h3_engine.utils.library_imports import configure_minimal_imports

with configure_minimal_imports():
    import h3_studio.server
from h3_studio.ui import page

assert h3_studio.server.__file__.startswith(os.getcwd())
page.get_static_url()  # reads static files
"""


def test_space_imports_from_uploaded_files(deployment_hub, tmp_path):
    assert main(["deploy", SPACE]) == 0
    directory = tmp_path / "space"
    for name, content in deployment_hub.repos["space", SPACE].files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    subprocess.run([sys.executable, "-c", IMPORT_APP], cwd=directory, check=True)


def test_wheel_deploys_same_files_without_torch(deployment_hub, tmp_path):
    checkout, site_packages = get_shared_checkout(), tmp_path / "site-packages"
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist"]
    subprocess.run(build_command, cwd=checkout, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site_packages)
    (site_packages / "unrelated_module.py").touch()
    script = (
        f"import sys, h3_studio.cli as c; assert not c.main(['deploy', '{SPACE}']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=site_packages, check=True)
    assert deployment_hub.repos["space", SPACE].files == collect_product_files(checkout)


def test_job_script_installs_pinned_source(deployment_hub, tmp_path, monkeypatch):
    monkeypatch.delenv("H3_QUANT", raising=False)
    monkeypatch.setenv("H3_AOTI_REPO", "owner/packages")
    start_compile_job(read_settings(), replace=True)
    deployment_hub.repos["dataset", "owner/packages-source"].commit({})  # a later commit must not affect the Job

    # Run the Job's script with the real `hf`. `python` and `h3` are stubs that log their arguments.
    stub_directory = tmp_path / "bin"
    stub_directory.mkdir()
    for name in ("python", "h3"):
        stub = stub_directory / name
        stub.write_text(f'#!/bin/sh\necho {name} "$@" $H3_MODEL_REPO $H3_QUANT >> {tmp_path}/calls\n')
        stub.chmod(0o755)
    search_path = os.pathsep.join([str(stub_directory), str(Path(sys.executable).parent), os.environ["PATH"]])
    overrides = {"PATH": search_path, "TMPDIR": str(tmp_path), "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    job = deployment_hub.started_job
    subprocess.run(job["command"], env=os.environ | job["environment"] | overrides, check=True)
    _, install_call, build_call = (tmp_path / "calls").read_text().splitlines()
    assert build_call == "h3 compile --upload --replace random int8"
    assert collect_product_files(tmp_path / install_call.split()[-3]) == collect_product_files(get_shared_checkout())
