"""A run's output directory. The state file is written last and atomically, so a killed run can always be resumed."""

import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from h3_engine.errors import InputError
from h3_engine.utils.atomic_files import read_json, remove_temp_directories, write_atomically, write_json
from h3_engine.utils.paths import get_display_name, get_path_type
from h3_train.dataset import format_names
from h3_train.dataset_files import RUN_LOSSES_NAME, RUN_MANIFEST_NAME

VERSION = 1  # of run.json, state.pt and each line of losses.jsonl
# A run.json without this key is of a run that trained unquantized, on the start of each video at the top level.
DATASET_VERSION_KEY, DATASET_VERSION = "dataset_version", 2
_ADDED_SETTINGS = {"first_frame": False, "last_frame": False, "references": False}  # where a run.json lacks them
_NEW_DIRECTORY_HINT = "give -o a new directory"


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = get_display_name(path.absolute())
        self.lora_path, self.samples_directory = path / "lora.safetensors", path / "samples"
        self._manifest_path, self._state_path = path / RUN_MANIFEST_NAME, path / "state.pt"
        self._losses_path = path / RUN_LOSSES_NAME
        self.comfyui_lora_path = path / "lora_comfyui.safetensors"

    def get_step_lora_path(self, step: int) -> Path:
        return self.path / f"lora-{step:06d}.safetensors"

    def read_legacy_clip_names(self) -> set[str] | None:
        """Return the clips of a saved run that predates DATASET_VERSION_KEY, or None for any other directory."""
        with suppress(ValueError, OSError, KeyError, TypeError):  # `check_resumable` reports these
            if self._state_path.exists() and DATASET_VERSION_KEY not in (stored := read_json(self._manifest_path)):
                return set(stored["clips"])
        return None

    def check_resumable(self, manifest: Mapping[str, Any]) -> None:
        """Reject a directory that contains unrelated files, or weights from a run with another `manifest`."""
        try:
            names = [path.name for path in self.path.iterdir()] if get_path_type(self.path) else []
        except OSError as error:
            raise InputError(f"{self.name} cannot be used ({error.strerror}); {_NEW_DIRECTORY_HINT}.") from None
        if self._manifest_path.name not in names:
            if any(not name.startswith(".") for name in names):
                raise InputError(f"{self.name} contains files that are not a training run's; {_NEW_DIRECTORY_HINT}.")
            return
        try:
            stored = self._check_version(read_json(self._manifest_path), self._manifest_path)
            differences = _diff_manifests(stored, json.loads(json.dumps(manifest)))
        except (json.JSONDecodeError, UnicodeDecodeError, OSError, KeyError, TypeError, AttributeError):
            raise self._make_corrupt_file_error(self._manifest_path) from None
        if differences and any(name.endswith((".safetensors", ".pt")) for name in names):
            raise InputError(
                f"{self.name} contains a run that differs from this one: {'; '.join(differences)}. Revert that to "
                f"resume, or {_NEW_DIRECTORY_HINT} and set start to its {self.lora_path.name}."
            )
        # A kill during the first save leaves one numbered LoRA and no state. Any other weights would be overwritten.
        saves = [name for name in names if name.startswith("lora-") and name.endswith(".safetensors")]
        if self._state_path.name not in names and len(saves) != 1 and (saves or self.lora_path.name in names):
            raise InputError(
                f"{self.name} has no {self._state_path.name}, so it cannot be resumed; {_NEW_DIRECTORY_HINT}, and set "
                "start to its latest LoRA."
            )

    @contextmanager
    def lock_for_writing(self, manifest: Mapping[str, Any]) -> Iterator[None]:
        """Hold the directory's exclusive lock, after removing temporary files and writing `manifest` to run.json."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is training in {self.name}; wait, or {_NEW_DIRECTORY_HINT}.") from None
        except OSError as error:
            raise InputError(f"{self.name} cannot be written ({error.strerror}); {_NEW_DIRECTORY_HINT}.") from None
        try:
            self.check_resumable(manifest)
            remove_temp_directories(self.path, "*")
            remove_temp_directories(self.samples_directory, "*")
            write_json(self._manifest_path, {"version": VERSION, **manifest})
            yield
        finally:
            lock.release()

    def read_state(self) -> dict[str, Any] | None:
        if not self._state_path.exists():
            return None
        try:
            with zipfile.ZipFile(self._state_path) as archive:
                if archive.testzip() is not None:  # torch.load ignores the archive's checksums
                    raise self._make_corrupt_file_error(self._state_path)
            state = torch.load(self._state_path, "cpu", weights_only=True, mmap=True)
            return self._check_version(state, self._state_path)
        except (RuntimeError, pickle.UnpicklingError, zipfile.BadZipFile, OSError, KeyError, TypeError):
            raise self._make_corrupt_file_error(self._state_path) from None

    def write_state(self, state: Mapping[str, Any]) -> None:
        # With a path in place of a file object, torch.save does not report why a write failed.
        with write_atomically(self._state_path) as temp_path, temp_path.open("wb") as file:
            torch.save({"version": VERSION, **state}, file)

    def append_losses(self, step: int, losses: Mapping[str, float]) -> None:
        with self._losses_path.open("a") as file:
            print(json.dumps({"version": VERSION, "step": step, **losses}), file=file)

    def truncate_losses(self, first_step: int) -> None:
        """Remove the losses from `first_step` on: those steps were not saved and will run again."""
        kept_lines = []
        for line in self._losses_path.read_bytes().splitlines(keepends=True) if self._losses_path.exists() else []:
            with suppress(ValueError, KeyError, TypeError):  # a kill may have truncated the last line
                if json.loads(line)["step"] < first_step:
                    kept_lines.append(line)
        with write_atomically(self._losses_path) as temp_path:
            temp_path.write_bytes(b"".join(kept_lines))

    def _check_version(self, content: dict[str, Any], path: Path) -> dict[str, Any]:
        if content["version"] != VERSION:
            raise InputError(f"{path.name} in {self.name} has a version other than {VERSION}; {_NEW_DIRECTORY_HINT}.")
        return content

    def _make_corrupt_file_error(self, path: Path) -> InputError:
        hint = f"{_NEW_DIRECTORY_HINT}, and set start to its {self.lora_path.name}"
        return InputError(f"{path.name} in {self.name} is corrupt; {hint}.")


def _diff_manifests(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    stored_settings = _ADDED_SETTINGS | stored["settings"]
    differences = [
        f"{key} was {json.dumps(stored_settings.get(key))} and is {json.dumps(value)}"
        for key, value in current["settings"].items()
        if stored_settings.get(key) != value
    ]
    differences += [
        f"{name} has other weights"
        for name, digest in current["weights"].items()
        if stored["weights"].get(name) != digest
    ]
    old, new = stored["clips"], current["clips"]
    clip_changes = {
        "clips were added": new.keys() - old.keys(),
        "clips were removed": old.keys() - new.keys(),
        "clips or captions changed": {name for name in old.keys() & new.keys() if old[name] != new[name]},
    }
    return differences + [
        f"{change} ({format_names(sorted(names))})" for change, names in clip_changes.items() if names
    ]
