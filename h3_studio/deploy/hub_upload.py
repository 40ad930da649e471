"""The Hub operations that a Space deployment and a compile Job share."""

import re
from contextlib import AbstractContextManager

import huggingface_hub

from h3_engine.errors import H3Error, InputError
from h3_engine.utils.hub import REPO_ID_PATTERN, translate_hub_errors


def check_repo_id(name: str, repo: str) -> None:
    if not re.fullmatch(REPO_ID_PATTERN, repo):
        raise InputError(f"{name} is {repo!r}; write a Hub id as OWNER/NAME.")


def get_required_token() -> str:
    if not (token := huggingface_hub.get_token()):
        raise InputError("There is no Hugging Face token; run `hf auth login`, or set HF_TOKEN to one that may write.")
    return token


def translate_deploy_errors(action: str, *secrets: str) -> AbstractContextManager[None]:
    """Report the Hub's reason for a failed `action`, such as a plan without ZeroGPU, with `secrets` masked."""
    return translate_hub_errors(
        lambda failure: H3Error(f"Could not {action}: {failure.server_message.rstrip('.')}."), secrets
    )


def push_files(files: dict[str, bytes], repo: str, repo_type: str) -> str:
    """Upload `files` in one commit, which also deletes stale files in their top-level directories. Return its id."""
    directories = tuple({name.split("/")[0] + "/" for name in files if "/" in name})
    remote_files = huggingface_hub.list_repo_files(repo, repo_type=repo_type)
    stale = [name for name in remote_files if name.startswith(directories) and name not in files]
    return huggingface_hub.create_commit(
        repo,
        [
            *map(huggingface_hub.CommitOperationDelete, stale),
            *(huggingface_hub.CommitOperationAdd(name, content) for name, content in files.items()),
        ],
        commit_message="Update H3 Studio",
        repo_type=repo_type,
    ).oid
