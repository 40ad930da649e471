"""Converts any checkpoint into a complete store. An interrupted conversion resumes where it stopped."""

import filecmp
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from h3_engine.errors import CheckpointError, InputError
from h3_engine.model.adaln_table import TABLE_SHAPE_KEY, is_pruned
from h3_engine.model.registry import COMPONENT_NAMES, TRANSFORMER_NAMES
from h3_engine.settings import Settings
from h3_engine.utils.atomic_files import is_disk_full, remove_temp_directories, write_atomically
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.utils.hub import DISK_FULL_MESSAGE, Pin
from h3_engine.utils.progress import ProgressCallback
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.conversion.execution import (
    check_disk_space,
    estimate_cost,
    run_conversion_tasks,
    select_conversion_device,
)
from h3_engine.weights.conversion.lora_merge import NO_MERGE, LoraMerge
from h3_engine.weights.conversion.shards import (
    ShardDownloader,
    compute_component_fingerprint,
)
from h3_engine.weights.conversion.tasks import ConversionTask, plan_conversion
from h3_engine.weights.folds import FoldRequest, check_fold_request
from h3_engine.weights.manifest import MANIFEST_FILE, STORE_FORMAT, Manifest, read_manifest, write_manifest
from h3_engine.weights.source import list_metadata_files, open_hub_checkpoint
from h3_engine.weights.store import (
    filter_store_files,
    has_fingerprint,
    is_valid_store_file,
    list_complete_files,
    list_complete_folds,
    list_component_files,
)
from h3_engine.weights.tensor_file import TensorFile
from h3_engine.weights.verification import (
    check_store,
    delete_damaged_files,
    find_damaged_metadata,
    write_metadata_checksums,
)

# Largest first: those keep the most shards on disk, and the store is still small at that point.
CONVERSION_ORDER = ("text_encoder", "transformer", "transformer_ref", "vae", "audio_vae")


def convert_checkpoint(
    checkpoint: Checkpoint,
    settings: Settings,
    progress: ProgressCallback | None = None,
    folds: Sequence[FoldRequest] = (),
    merge: LoraMerge = NO_MERGE,
    omitted: Collection[str] = (),
) -> Path:
    """Return the directory of the checkpoint's store at `settings.quant`, with the extra `folds`.

    The directory is a valid H3_MODEL_REPO. Each distinct `merge` gets a separate store. The components `omitted`
    are neither downloaded nor converted, and a later call can add them.
    """
    if checkpoint.kind == "random":
        raise InputError("H3_MODEL_REPO=random has no weights to store; name a checkpoint.")
    for request in folds:
        check_fold_request(request, checkpoint.configs)
    progress = progress or (lambda line: None)
    folds = [fold for fold in folds if fold.component not in omitted]
    try:
        if manifest := read_manifest(checkpoint.directory, checkpoint.name):
            return _complete_existing_store(checkpoint, manifest, settings, progress, folds, omitted)
        return _build_store(checkpoint, settings, progress, folds, merge, omitted)
    except Exception as error:
        if is_disk_full(error):
            raise CheckpointError(DISK_FULL_MESSAGE) from error
        if isinstance(error, OSError):
            raise CheckpointError(f"{error.filename or 'The store'} cannot be used: {error.strerror}.") from error
        raise


def get_store_directory(checkpoint: Checkpoint, settings: Settings, merge: LoraMerge = NO_MERGE) -> Path:
    source = checkpoint.pin.revision if checkpoint.pin else str(checkpoint.directory.resolve())
    name = f"{checkpoint.name.replace('/', '--')}-{compute_digest(source)}"
    if checkpoint.files:
        locations = {component: _get_file_id(file.file) for component, file in checkpoint.files.items()}
        # Use a separate store while a transformer's file is unusable, so that a store that contains it is not modified.
        locations |= {component: [] for component in TRANSFORMER_NAMES if component not in checkpoint.configs}
        name = f"single-files-{compute_digest([source, locations])}"
    if merge.loras:
        name += f"-merged-{compute_digest({component: merge.compute_digest(component) for component in merge.loras})}"
    return settings.cache / "stores" / f"{name}-{settings.quant}-v{STORE_FORMAT}"


def _get_file_id(file: TensorFile) -> list[str]:
    return [file.location.revision if isinstance(file.location, Pin) else str(file.location.resolve()), file.path]


def _build_store(
    checkpoint: Checkpoint,
    settings: Settings,
    progress: ProgressCallback,
    folds: Sequence[FoldRequest],
    merge: LoraMerge,
    omitted: Collection[str],
) -> Path:
    store = get_store_directory(checkpoint, settings, merge)
    precision = settings.quant
    pin = checkpoint.pin
    # After a merge, the weights are no longer those that the default preset's LoRA was trained on.
    kind = "custom" if merge.loras and checkpoint.kind == "released" else checkpoint.kind
    origin = f"{pin.repo}@{pin.revision}" if pin and not checkpoint.files else None
    table_shapes = {name: config[TABLE_SHAPE_KEY] for name, config in checkpoint.configs.items() if is_pruned(config)}

    def compute_fingerprints() -> dict[str, str]:
        return {
            name: merge.extend_fingerprint(name, compute_component_fingerprint(checkpoint, name, precision))
            for name in CONVERSION_ORDER
            if name in checkpoint.configs
        }

    manifest = Manifest(precision, kind, origin, compute_fingerprints(), merge.manifest_entries, table_shapes)
    metadata_files = [name for name in list_metadata_files(checkpoint.directory) if not name.endswith(".index.json")]
    delete_damaged_files(store, omitted, settings.cache, progress)
    if _has_current_metadata(checkpoint, store, metadata_files, manifest) and _has_all_files(
        store, manifest, folds, omitted
    ):
        return store  # without the lock, since the cache may be read-only
    with _lock_store(store, progress):
        manifest = replace(manifest, fingerprints=compute_fingerprints())  # the wait may have been long
        _link_unchanged_files(store, manifest)
        delete_damaged_files(store, omitted, settings.cache, progress)
        tasks = _plan_remaining_tasks(checkpoint, store, manifest, folds, merge, omitted)
        is_current = _has_current_metadata(checkpoint, store, metadata_files, manifest)
        if not is_current:
            (store / MANIFEST_FILE).unlink(missing_ok=True)
        _run_tasks(store, tasks, settings, progress)
        if compute_fingerprints() != manifest.fingerprints:
            for task in tasks:
                task.path.unlink()
            raise CheckpointError(f"{checkpoint.name} changed while it was being converted; run again.")
        if not is_current:
            _remove_stale_files(store, manifest)
            for name in metadata_files:
                with write_atomically(store / name) as temp_path:
                    shutil.copyfile(checkpoint.directory / name, temp_path)
            write_metadata_checksums(store, metadata_files)
            write_manifest(store, manifest)
    check_store(store, omitted, settings.cache, progress)
    return store


def _has_all_files(store: Path, manifest: Manifest, folds: Sequence[FoldRequest], omitted: Collection[str]) -> bool:
    return not _find_missing_folds(store, manifest, folds) and all(
        name in omitted or list_complete_files(store / name, fingerprint)
        for name, fingerprint in manifest.fingerprints.items()
    )


def _link_unchanged_files(store: Path, manifest: Manifest) -> None:
    """Hard-link the components that another store has from the same source. Files are never modified in place."""
    for component, fingerprint in manifest.fingerprints.items():
        if list_complete_files(store / component, fingerprint):
            continue
        copies = (list_complete_files(directory, fingerprint) for directory in store.parent.glob(f"*/{component}"))
        for path in next(filter(None, copies), []):
            (store / component).mkdir(exist_ok=True)
            with suppress(OSError):  # it exists, or the file system has no hard links and it is converted instead
                os.link(path, store / component / path.name)


def _has_current_metadata(checkpoint: Checkpoint, store: Path, metadata_files: list[str], manifest: Manifest) -> bool:
    """Return whether `store` has `manifest` and exactly the checkpoint's `metadata_files`."""
    identical_files, *_ = filecmp.cmpfiles(checkpoint.directory, store, metadata_files, shallow=False)
    if identical_files != metadata_files or list_metadata_files(store) != sorted([*metadata_files, MANIFEST_FILE]):
        return False
    try:
        return read_manifest(store, store.name) == manifest and not find_damaged_metadata(store)
    except CheckpointError:
        return False


def _remove_stale_files(store: Path, manifest: Manifest) -> None:
    """Delete the metadata files, and the weight files that were converted from an earlier version of the source."""
    for name in list_metadata_files(store):
        (store / name).unlink()
    for component in COMPONENT_NAMES:
        if component not in manifest.fingerprints:
            shutil.rmtree(store / component, ignore_errors=True)
            continue
        current_files = set(list_complete_files(store / component, manifest.fingerprints[component]))
        current_files.update(*list_complete_folds(store, component, manifest).values())
        for path in set((store / component).rglob("*.safetensors")) - current_files:
            path.unlink()


def _complete_existing_store(
    checkpoint: Checkpoint,
    manifest: Manifest,
    settings: Settings,
    progress: ProgressCallback,
    folds: Sequence[FoldRequest],
    omitted: Collection[str],
) -> Path:
    """Download a published store and add missing `folds`. A store that needs nothing may be read-only."""
    store = checkpoint.directory
    if checkpoint.pin:
        delete_damaged_files(store, omitted, settings.cache, progress)
        if _list_missing_downloads(checkpoint.pin, store, omitted):
            with _lock_store(store, progress):
                _download_store(checkpoint.pin, store, progress, omitted)
    for component in checkpoint.configs.keys() - omitted:
        list_component_files(store, component, manifest)  # raises if a file is missing
    if missing_folds := _find_missing_folds(store, manifest, folds):
        if manifest.merged_loras:  # the origin's weights lack the merged LoRAs
            raise CheckpointError(
                f"{checkpoint.name} has no fold for this adapter; run the same h3 convert --merge on the original "
                "checkpoint again, with --fold-for."
            )
        if manifest.origin is None:
            raise CheckpointError(
                f"{checkpoint.name} has no fold for this adapter; run h3 convert --fold-for on the checkpoint that "
                "it was converted from."
            )
        origin = open_hub_checkpoint(manifest.origin, settings)
        fingerprints = {fold.component: manifest.fingerprints[fold.component] for fold in missing_folds}
        with _lock_store(store, progress):
            tasks = _plan_remaining_tasks(origin, store, replace(manifest, fingerprints=fingerprints), missing_folds)
            _run_tasks(store, tasks, settings, progress)
    check_store(store, omitted, settings.cache, progress)
    return store


def _list_missing_downloads(pin: Pin, store: Path, omitted: Collection[str]) -> list[str]:
    names = [name for name in filter_store_files(pin.files) if name.partition("/")[0] not in omitted]
    return [name for name in names if not is_valid_store_file(store / name)]


def _download_store(pin: Pin, store: Path, progress: ProgressCallback, omitted: Collection[str]) -> None:
    if not (names := _list_missing_downloads(pin, store, omitted)):
        return
    for name in names:
        (store / name).unlink(missing_ok=True)
    with closing(ShardDownloader(pin, store, names, progress, num_threads=4)) as downloader:
        check_disk_space(store, download_bytes := sum(pin.files[name] for name in names))
        progress(f"Downloading {len(names)} files of {pin.repo}: {download_bytes / 1e9:.1f} GB, and as much disk")
        downloader.download_shards(names, wait_for=names)


def _find_missing_folds(store: Path, manifest: Manifest, folds: Sequence[FoldRequest]) -> list[FoldRequest]:
    return [fold for fold in folds if fold.digest not in list_complete_folds(store, fold.component, manifest)]


def _plan_remaining_tasks(
    checkpoint: Checkpoint,
    store: Path,
    manifest: Manifest,
    folds: Sequence[FoldRequest],
    merge: LoraMerge = NO_MERGE,
    omitted: Collection[str] = (),
) -> list[ConversionTask]:
    """Return the unfinished tasks. Run every check that is possible before downloading or modifying the store."""
    tasks: list[ConversionTask] = []
    missing_folds = _find_missing_folds(store, manifest, folds)
    for name, fingerprint in manifest.fingerprints.items():
        component_folds = [fold for fold in missing_folds if fold.component == name]
        if name not in omitted and (component_folds or not list_complete_files(store / name, fingerprint)):
            planned = plan_conversion(checkpoint, name, manifest.precision, store, fingerprint, component_folds, merge)
            tasks += [task for task in planned if not has_fingerprint(task.path, task.fingerprint)]
    for shard, source in {shard: task.source for task in tasks for shard in task.shards}.items():
        if source.pin is None:
            source.check_shard(source.directory, shard)
    check_disk_space(store, estimate_cost(store, tasks).peak_disk_bytes)  # raises if the repo lacks a shard
    return tasks


def _run_tasks(store: Path, tasks: Sequence[ConversionTask], settings: Settings, progress: ProgressCallback) -> None:
    if tasks:  # an ordinary start must not touch the GPU
        run_conversion_tasks(store, tasks, progress, select_conversion_device(settings))


@contextmanager
def _lock_store(store: Path, progress: ProgressCallback) -> Iterator[None]:
    store.mkdir(parents=True, exist_ok=True)
    lock = FileLock(store / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        progress("Waiting for another process that is writing this store")
        lock.acquire()
    try:
        remove_temp_directories(store, "**/*")
        yield
    finally:
        lock.release()
