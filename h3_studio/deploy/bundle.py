"""Collects the product's files from a checkout or an installed wheel."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

from h3_engine.errors import InputError

PROJECT_ROOT = Path(__file__).resolve().parents[2]
# The newest version that ZeroGPU is known to accept. It is in a package's key, so the Space and the Job must agree.
SPACE_TORCH_VERSION = "2.13.0"
_HUB_TOKEN = re.compile(rb"hf_(?<!\whf_)[A-Za-z0-9]{30,}")  # a leading \b would disable the literal search
# In a source directory without git, only these files are collected.
_ALLOWED_FILE = re.compile(
    r"\.(py|html|css|js|md|txt|toml|safetensors|png|jpg|gif|svg|wav|mp4|typed)$|/weights/trained/.+\.json$"
)


def collect_product_files(root: Path = PROJECT_ROOT) -> dict[str, bytes]:
    """Return the files that pyproject.toml puts in the wheel, by their path in a checkout, with torch pinned."""
    is_installed = (root / "h3_space_files").is_dir()
    data_root = root / "h3_space_files" if is_installed else root
    wheel = tomllib.loads((data_root / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    paths = _list_files(root, wheel["only-include"]) | _list_files(data_root, list(wheel["force-include"]))

    if is_installed:
        included = set(paths)
    elif (root / ".git").exists():
        included = set(subprocess.check_output(["git", "ls-files", "-z"], cwd=root, text=True).split("\0"))
    else:
        included = set(filter(_ALLOWED_FILE.search, paths))
    if untracked := sorted(paths.keys() - included):
        print(f"Left out as untracked: {', '.join(untracked)}", file=sys.stderr)
    files = {name: path.read_bytes() for name, path in sorted(paths.items()) if name in included}

    for name in ("app.py", "README.md", "requirements.txt"):
        if name not in files:
            raise InputError(f"{root} has no {name} to upload; restore it, or add it to git.")
    for name, content in files.items():
        if _HUB_TOKEN.search(content):
            raise InputError(f"{name} contains what looks like a Hugging Face token; remove it, and revoke it.")
    torch_pin = f"torch=={SPACE_TORCH_VERSION}".encode()
    return files | {"requirements.txt": re.sub(rb"(?m)^torch[<>=].*", torch_pin, files["requirements.txt"])}


def _list_files(directory: Path, entries: list[str]) -> dict[str, Path]:
    """Return the regular files at or under `entries`, by relative path, except hidden files and bytecode."""
    paths = (path for entry in entries for path in (directory / entry, *(directory / entry).rglob("*")))
    files = {path.relative_to(directory).as_posix(): path for path in paths if path.is_file() and not path.is_symlink()}
    return {name: path for name, path in files.items() if not re.search(r"(^|/)(\.|__pycache__)", name)}
