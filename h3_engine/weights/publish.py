"""Publishes a store on the Hub, so that later starts download it instead of converting."""

import tempfile
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from h3_engine.errors import CheckpointError, InputError
from h3_engine.utils.hub import translate_checkpoint_errors
from h3_engine.weights.manifest import MANIFEST_FILE, read_manifest
from h3_engine.weights.source import filter_metadata_files, list_absent_transformers, list_metadata_files
from h3_engine.weights.store import filter_store_files, list_complete_folds, list_component_files

_NEW_REPO_FILES = {".gitattributes", "README.md"}


def prepare_repo(repo: str, private: bool = True, has_merged_loras: bool = False) -> tuple[str, str | None, set[str]]:
    """Create `repo`, or check that a store may replace its content. Return its full id, head commit and files.

    `push_store` calls this too. Call it first to reject a bad name or token before an hour of conversion.
    """
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise InputError(f"{repo!r} is not a Hub id; write it as OWNER/NAME.") from None
    with translate_checkpoint_errors(repo, writing=True):
        repo = huggingface_hub.create_repo(repo, private=private, exist_ok=True).repo_id
        info = huggingface_hub.model_info(repo)
    files = {file.rfilename for file in info.siblings or ()}
    if private and not info.private:
        raise InputError(f"{repo} exists and is public; name a private repo, or ask for a public one explicitly.")
    if MANIFEST_FILE not in files and files - _NEW_REPO_FILES:
        raise InputError(f"{repo} holds files that are not a store, and pushing would replace them; name a new repo.")
    if has_merged_loras and MANIFEST_FILE in files and not _is_merged_store(repo, info.sha):
        raise InputError(f"{repo} holds a plain store, which one with a merged LoRA would replace; name another repo.")
    return repo, info.sha, files


def _is_merged_store(repo: str, commit: str | None) -> bool:
    with tempfile.TemporaryDirectory() as directory, translate_checkpoint_errors(repo):
        huggingface_hub.hf_hub_download(repo, MANIFEST_FILE, revision=commit, local_dir=directory)
        manifest = read_manifest(Path(directory), repo)
    return bool(manifest and manifest.merged_loras)


def push_store(store: Path, repo: str, private: bool = True) -> str:
    """Upload `store` to `repo` in one commit. Return REPO@COMMIT, which is a valid H3_MODEL_REPO."""
    if (manifest := read_manifest(store, store.name)) is None:
        raise CheckpointError(f"{store.name} is not a finished store; run h3 convert first.")
    weight_files: list[Path] = []
    absent = list_absent_transformers(store)
    for component in manifest.fingerprints.keys() - absent:
        weight_files += list_component_files(store, component, manifest)
        weight_files += [path for fold in list_complete_folds(store, component, manifest).values() for path in fold]
    metadata_files = [name for name in list_metadata_files(store) if name.split("/")[0] not in absent]
    names = [*metadata_files, *(path.relative_to(store).as_posix() for path in weight_files)]

    repo, parent_commit, remote_files = prepare_repo(repo, private, bool(manifest.merged_loras))
    # Delete only the previous store's files, not a model card or a license that the owner added.
    previous_files = (*filter_store_files(remote_files), *filter_metadata_files(remote_files))
    stale = sorted({name for name in previous_files if "/" in name}.difference(names))
    with translate_checkpoint_errors(repo, writing=True):
        commit = huggingface_hub.create_commit(
            repo,
            [*(CommitOperationAdd(name, store / name) for name in names), *map(CommitOperationDelete, stale)],
            commit_message=f"Store at {manifest.precision}",
            parent_commit=parent_commit,
        )
    return f"{repo}@{commit.oid}"
