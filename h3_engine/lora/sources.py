"""Resolves a LoRA's source, a local path or a Hub id, to a local file."""

import os
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from filelock import FileLock

from h3_engine.errors import InputError
from h3_engine.lora.formats import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE
from h3_engine.lora.header import MAX_FILE_BYTES, quote_value
from h3_engine.lora.loader import MAX_CONFIG_BYTES
from h3_engine.schema.request import Lora
from h3_engine.schema.validators import make_value_error, validate_lora_scale, validate_path, validate_text
from h3_engine.settings import Settings
from h3_engine.utils.atomic_files import create_directory_once, remove_temp_directories
from h3_engine.utils.disk_cache import evict_entries
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.utils.hub import HUB_FILE_ID, HubFailure, translate_hub_errors
from h3_engine.utils.paths import get_display_name

# Limits for LoRAs that a server's users name (`Lora.from_visitor`), as opposed to its operator.
MAX_UNTRUSTED_FILE_BYTES = 3 * 2**30
MAX_UNTRUSTED_CACHE_BYTES = 12 * 2**30
MAX_UNTRUSTED_CACHE_FILES = 24
# A file is kept this long after a request named it, so that the request can run. This also limits the download rate.
MIN_RETENTION_SECONDS = 600

_SUFFIX = ".safetensors"
_TIMEOUT_SECONDS = 15


def from_hub_id(text: object, scale: object = 1.0) -> Lora:
    """Return a `Lora` for untrusted `text`: it is never treated as a path, and is downloaded without a token.

    For a file that a user uploaded, use `Lora(Path(upload), scale)`.
    """
    source = validate_text("A LoRA's Hub id", text).strip()
    _parse_hub_id(source)
    return Lora(source, validate_lora_scale(scale), from_visitor=True)


def is_hub_id(source: Path | str) -> bool:
    """Return whether a trusted `source` is a string in Hub id syntax that does not name an existing path."""
    match = HUB_FILE_ID.fullmatch(source) if isinstance(source, str) else None
    return match is not None and not match["repo"].endswith(_SUFFIX) and not os.path.lexists(source)


def resolve_lora(lora: Lora, settings: Settings) -> tuple[str, Path]:
    """Return the display name and the local file. A Hub id is resolved on every call, to its latest commit."""
    if not (lora.from_visitor or is_hub_id(lora.source)):
        path = validate_path("A LoRA", lora.source)
        return get_display_name(path), path
    with _translate_download_errors(str(lora.source), lora.from_visitor):
        remote = _find_remote_lora(str(lora.source), lora.from_visitor)
        directory = _get_cache_root(settings, "visitors" if lora.from_visitor else "own") / remote.cache_key
        if lora.from_visitor:
            _download_untrusted(remote, directory)
        else:
            create_directory_once(directory, remote.download_files)
    return f"{remote.repo}/{remote.file}", directory / remote.file


def resolve_preset_lora(
    source: Path | str, settings: Settings, download: bool = True, revision: str | None = None
) -> Path | None:
    """Return a preset's file, or None if it is not downloaded. The first download is kept, so restarts work offline."""
    if not is_hub_id(source):
        return Path(source)
    hub_id = str(source)
    directory = _get_cache_root(settings, "presets") / compute_digest(f"{hub_id}@{revision}" if revision else hub_id)
    if download:
        with _translate_download_errors(hub_id, is_untrusted=False):
            create_directory_once(
                directory, lambda path: _find_remote_lora(hub_id, False, revision).download_files(path)
            )
    return next(directory.rglob(f"*{_SUFFIX}"), None)


def _get_cache_root(settings: Settings, category: str) -> Path:
    return settings.cache / "loras-v1" / category


def _parse_hub_id(source: str) -> tuple[str, str | None]:
    """Return the repo and the file, if `source` names one."""
    if not (match := HUB_FILE_ID.fullmatch(source)):
        raise make_value_error("A LoRA's Hub id", source, f"write it as OWNER/REPO or OWNER/REPO/FILE{_SUFFIX}")
    if match["file"] and not match["file"].endswith(_SUFFIX):
        raise InputError(f"{source} is not a {_SUFFIX} file, the only supported format; name one.")
    return match["repo"], match["file"]


@dataclass(frozen=True)
class _RemoteLora:
    repo: str
    commit: str
    file: str
    file_sizes: dict[str, int]  # of `file`, and of peft's config if it is in the same directory
    token: bool | None  # False sends no token; None sends this machine's

    @property
    def cache_key(self) -> str:
        return compute_digest([self.repo.lower(), self.commit, self.file])

    def download_files(self, directory: Path) -> None:
        for name in self.file_sizes:
            huggingface_hub.hf_hub_download(
                self.repo, name, revision=self.commit, local_dir=directory, token=self.token
            )


def _find_remote_lora(source: str, is_untrusted: bool, revision: str | None = None) -> _RemoteLora:
    """Pick the file from the repo's listing and check its size, without downloading it."""
    repo, file = _parse_hub_id(source)
    token = False if is_untrusted else None
    info = huggingface_hub.model_info(
        repo, revision=revision, files_metadata=True, token=token, timeout=_TIMEOUT_SECONDS
    )
    sizes = {entry.rfilename: entry.size for entry in info.siblings or () if entry.size is not None}
    candidates = sorted(name for name in sizes if name.endswith(_SUFFIX) and HUB_FILE_ID.fullmatch(f"{repo}/{name}"))
    if not candidates:
        raise InputError(f"{repo} has no {_SUFFIX} file, the only supported format; name another repo.")
    if file is None and len(candidates) == 1:
        file = candidates[0]
    if file is None or file not in candidates:
        cause = f"has no {file}" if file else f"has {len(candidates)} {_SUFFIX} files"
        examples = ", ".join(map(quote_value, candidates[:3]))
        raise InputError(f"{repo} {cause}; name one as {repo}/FILE, such as {examples}.")

    size_limits = {file: MAX_UNTRUSTED_FILE_BYTES if is_untrusted else MAX_FILE_BYTES}
    config_file = str(PurePosixPath(file).with_name(PEFT_CONFIG_FILE))
    if PurePosixPath(file).name == PEFT_WEIGHTS_FILE and config_file in sizes:
        size_limits[config_file] = MAX_CONFIG_BYTES
    for name, limit in size_limits.items():
        if sizes[name] > limit:
            raise InputError(f"{repo}/{name} is larger than the limit of {limit // 2**20:,} MiB; use a smaller LoRA.")
    return _RemoteLora(repo, str(info.sha), file, {name: sizes[name] for name in size_limits}, token)


def _download_untrusted(remote: _RemoteLora, directory: Path) -> None:
    """Download into the size-limited cache, or mark the cached copy as recently used."""
    with suppress(FileNotFoundError):
        os.utime(directory)
        create_directory_once(directory, remote.download_files)  # replaces a damaged copy
        return
    root = directory.parent
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_suffix(".lock")):  # one download at a time, so that the limits hold
        if not directory.is_dir():
            _free_cache_space(root, sum(remote.file_sizes.values()))
            os.utime(create_directory_once(directory, remote.download_files))


def _free_cache_space(root: Path, required_bytes: int) -> None:
    """Evict least recently used LoRAs until one more file of `required_bytes` fits."""
    remove_temp_directories(root, "*")
    for lock_file in root.glob("*.lock"):
        lock_file.unlink()
    if not evict_entries(
        root,
        max_bytes=MAX_UNTRUSTED_CACHE_BYTES - required_bytes,
        max_entries=MAX_UNTRUSTED_CACHE_FILES - 1,
        min_age_seconds=MIN_RETENTION_SECONDS,
    ):
        raise InputError(
            "The cache for LoRAs from the Hub is full of other requests' files; upload the file, or try again in "
            f"{MIN_RETENTION_SECONDS // 60} minutes."
        )


def _translate_download_errors(source: str, is_untrusted: bool) -> AbstractContextManager[None]:
    def make_error(failure: HubFailure) -> InputError:
        if failure.kind not in ("gated", "not_found"):
            cause = "the disk is full" if failure.kind == "disk_full" else failure.detail
            return InputError(f"{source} could not be fetched from the Hub ({cause}); try again.")
        if is_untrusted:
            return InputError(f"{source} is not public on the Hub; check the name, or upload the file.")
        return InputError(
            f"{source} is neither a file nor visible on the Hub; check the name, and HF_TOKEN if it is not public."
        )

    return translate_hub_errors(make_error)
