"""The `h3` command as a subprocess: what it imports, and what a terminal sees."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from h3_engine import limits
from h3_engine.media.mp4_metadata import read_settings
from h3_studio.cli import COMMANDS
from tests.support.cache import REPO_ROOT
from tests.support.media_files import write_image, write_video

pytestmark = pytest.mark.usefixtures("working_directory")


def run_h3(*argv, python_flags=()):
    command = [sys.executable, *python_flags, "-m", "h3_studio", *argv]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(REPO_ROOT)}, capture_output=True, text=True)


def run_module(*argv):
    subprocess.run([sys.executable, "-m", *map(str, argv)], check=True)


@pytest.mark.parametrize(
    "argv",
    [
        ["--help"],
        *([name, "--help"] for name in COMMANDS),
        ["generate", " ", "-o", "a.mp4"],
        ["generate", "A fox.", "-o", "a.mp4", "--duration", "nan"],
        ["generate", "A fox.", "-o", "a.mp4", "--ref", "missing.png"],
        ["generate", "A fox.", "-o", "a.mp4", "--ref", "oversized.png"],
        ["generate", "A fox.", "-o", "a.mp4", "--canvas", "4096x4096", "--duration", "15"],
        ["generate", "A fox.", "-o", "a.mp4", "--extend", "long.mkv"],
        ["generate", "A fox.", "-o", "a.mp4", "--steps", "1000"],
        ["generate", "--batch", "oversized.png"],
        ["stream", "A fox.", "-o", "a.mp4", "--chunk", "0"],
    ],
    ids=" ".join,
)
def test_help_and_usage_errors_import_no_torch(working_directory, argv):
    os.truncate(write_image(working_directory / "oversized.png"), limits.MAX_IMAGE_BYTES + 1)
    write_video(working_directory / "long.mkv", times=[0, 1, 600])
    result = run_h3(*argv, python_flags=["-X", "importtime"])
    assert result.returncode == (0 if "--help" in argv else 2)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported_modules
    assert not imported_modules & {"torch", "gradio", "diffusers", "transformers"}


def test_invalid_file_prints_one_line(working_directory):
    (working_directory / "notes.mp4").write_text("not a video")
    result = run_h3("generate", "A fox.", "-o", "a.mp4", "--ref", "notes.mp4")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith("h3: notes.mp4 ")


def test_wheel_generates_clip_outside_checkout(working_directory, tmp_path):
    run_module("build", "--wheel", "--no-isolation", "--outdir", tmp_path, REPO_ROOT)
    site_directory = tmp_path / "site"
    run_module("pip", "install", "-q", "--no-deps", "--no-index", "--target", site_directory, *tmp_path.glob("*.whl"))
    expected_assets = {path.name for path in (REPO_ROOT / "h3_studio/ui/static").iterdir()}
    assert expected_assets <= {path.name for path in (site_directory / "h3_studio/ui/static").iterdir()}

    command = [shutil.which("h3", path=site_directory / "bin"), "generate", "A fox.", "-o", "a.mp4", "--json"]
    command += ["--canvas=64x64", "--duration=2", "--steps=1"]
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "leaked" not in result.stderr
    assert "torchao" not in result.stderr
    assert "Warning" not in result.stderr
    assert json.loads(result.stdout)["seed"] == read_settings(working_directory / "a.mp4")["seed"]


@pytest.mark.slow
def test_import_prints_nothing():
    result = subprocess.run([sys.executable, "-c", "import h3_core"], cwd=REPO_ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
