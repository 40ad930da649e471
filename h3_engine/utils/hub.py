"""Hugging Face Hub ids, error translation, and downloads pinned to one commit.

`huggingface_hub` is imported inside the functions, so that argument validation can use the id patterns cheaply.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from h3_engine.errors import CheckpointError, H3Error
from h3_engine.settings import COMFY_RELEASE, IMAGE_CLASSIFIER, RELEASED, TEXT_CLASSIFIER
from h3_engine.utils.atomic_files import is_disk_full

_NAME = r"\w[\w.-]{0,95}"
_PATH_SEGMENT = r"\w[\w.+ ()\[\]-]{0,199}"
REPO_ID_PATTERN = rf"{_NAME}/{_NAME}"
PINNED_REPO_ID = re.compile(rf"(?P<repo>{REPO_ID_PATTERN})(?:@(?P<revision>[\w./-]+))?")
HUB_FILE_ID = re.compile(rf"(?P<repo>{REPO_ID_PATTERN})(?:/(?P<file>(?:{_PATH_SEGMENT}/){{0,8}}{_PATH_SEGMENT}))?")

# The commit of a repo whose id names no revision. Any other repo is read at its latest commit.
KNOWN_REVISIONS = {
    RELEASED: "42ed227ee7df40d41602854ae760620d6eb651fe",
    COMFY_RELEASE: "e5eb578a89295337b8ff433a035929ce0279e0b6",
    TEXT_CLASSIFIER: "fada3b2f655b89601929198343c94cd2f64d93cc",
    IMAGE_CLASSIFIER: "96cb0d0342c7afb80cab76ecc58b265fa44da256",
}
RETRY_DELAYS_SECONDS = (2.0, 10.0, 30.0)  # before each further attempt at a failed download

DISK_FULL_MESSAGE = "The disk is full; free some space and run again, which resumes."
FailureKind = Literal["gated", "not_found", "bad_revision", "forbidden", "disk_full", "other"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pin:
    """One commit of a Hub repo. All files of a checkpoint come from the same commit."""

    repo: str
    revision: str
    files: Mapping[str, int]  # size in bytes, by path

    def get_file_size(self, name: str) -> int:
        if name not in self.files:
            raise CheckpointError(f"{self.repo} has no {name}, so the checkpoint is incomplete.")
        return self.files[name]


@dataclass(frozen=True)
class HubFailure:
    """What is safe to show of a Hub client exception, whose own text may quote a signed URL or a local path."""

    kind: FailureKind
    detail: str  # the HTTP status, or else the exception's class name
    server_message: str  # the Hub's reason on one line, or else the exception's class name


def _describe_failure(error: Exception, secrets: Sequence[str]) -> HubFailure:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    kind: FailureKind
    if isinstance(error, errors.GatedRepoError):
        kind = "gated"
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        kind = "not_found"
    elif isinstance(error, errors.RevisionNotFoundError):
        kind = "bad_revision"
    elif is_disk_full(error):
        kind = "disk_full"
    else:
        kind = "forbidden" if status in (401, 403) else "other"
    server_message = " ".join((getattr(error, "server_message", None) or type(error).__name__).split())
    for secret in secrets:
        server_message = server_message.replace(secret, "***")
    return HubFailure(kind, str(status or type(error).__name__), server_message)


@contextmanager
def translate_hub_errors(make_error: Callable[[HubFailure], H3Error], secrets: Sequence[str] = ()) -> Iterator[None]:
    """Replace a Hub client exception with `make_error(failure)`. No message or traceback shows the `secrets`."""
    try:
        yield
    except H3Error:
        raise
    except Exception as error:  # the HTTP client and the Xet client share no base class
        raise make_error(_describe_failure(error, secrets)) from (None if secrets else error)


def translate_checkpoint_errors(
    repo: str, writing: bool = False, revision_hint: str | None = None
) -> AbstractContextManager[None]:
    """Raise `CheckpointError` when a transfer of weights from or to `repo` fails."""
    revision_hint = revision_hint or f"name one with H3_MODEL_REPO={repo}@REVISION"

    def make_error(failure: HubFailure) -> CheckpointError:
        permission = "write to" if writing else "read"
        messages = {
            "gated": f"{repo} is gated; accept its terms on the Hub and set HF_TOKEN.",
            "not_found": f"{repo} is neither a directory nor a visible Hub repo; check the name, and HF_TOKEN if it "
            "is private.",
            "bad_revision": f"{repo} has no such revision; {revision_hint}.",
            "forbidden": f"The Hub refused access; set HF_TOKEN to a token that may {permission} {repo}.",
            "disk_full": DISK_FULL_MESSAGE,
            "other": f"The transfer with {repo} on the Hub failed ({failure.detail}); run again to resume.",
        }
        return CheckpointError(messages[failure.kind])

    return translate_hub_errors(make_error)


def get_known_revision(repo: str) -> str | None:
    return next((commit for name, commit in KNOWN_REVISIONS.items() if name.lower() == repo.lower()), None)


def pin_repo(repo: str, revision: str | None = None, revision_hint: str | None = None) -> Pin:
    """Resolve `revision` to a commit and list its files. `revision_hint` says what to do if it does not exist."""
    import huggingface_hub

    with translate_checkpoint_errors(repo, revision_hint=revision_hint):
        info = huggingface_hub.model_info(repo, revision=revision or get_known_revision(repo), files_metadata=True)
    return Pin(repo, str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()})


def _retry_transfer[T](pin: Pin, name: str, transfer: Callable[[], T]) -> T:
    """Retry `transfer` after a network or server failure. The Hub client itself only resumes dropped connections."""
    with translate_checkpoint_errors(pin.repo):
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return transfer()
            except Exception as error:
                if not _is_transient(error):
                    raise
                logger.warning("Downloading %s failed; retrying in %g s.", name, delay_seconds)
            time.sleep(delay_seconds)
        return transfer()


def _is_transient(error: Exception) -> bool:
    from huggingface_hub import constants

    if isinstance(error, H3Error | PermissionError) or constants.HF_HUB_OFFLINE:
        return False
    failure = _describe_failure(error, ())
    is_client_error = failure.detail.startswith("4") and failure.detail not in ("408", "429")
    return failure.kind == "other" and not is_client_error


def download_range(pin: Pin, name: str, start: int, stop: int) -> bytes:
    """Return the bytes from `start` up to `stop` of the file `name`."""
    import huggingface_hub
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    def read_range() -> bytes:
        url = huggingface_hub.hf_hub_url(pin.repo, name, revision=pin.revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=60) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:  # the body would be the whole file
                raise CheckpointError(f"The server of {pin.repo} does not support range requests.")
            return response.read()

    return _retry_transfer(pin, name, read_range)


def download_file(
    pin: Pin, name: str, directory: Path, show_progress: bool = False, cancel_event: threading.Event | None = None
) -> Path:
    """Download `name` unless it is present at its full size. `directory` must hold files of this commit only.

    `cancel_event` stops retries, and an HTTP transfer at its next chunk. A Xet transfer needs `abort_xet_downloads`.
    """
    import huggingface_hub
    from huggingface_hub.utils import tqdm

    thread = threading.current_thread()

    def check_cancelled() -> None:
        # Xet reports its progress from other threads, in which an exception would not stop it.
        if cancel_event is not None and cancel_event.is_set() and threading.current_thread() is thread:
            raise CheckpointError(f"The download of {name} was cancelled.")

    class HiddenProgressBar(tqdm):  # a caller with several files shows one bar for all of them
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            check_cancelled()

    def download_once() -> None:
        progress_bar = tqdm if show_progress else HiddenProgressBar
        options: dict[str, Any] = {"force_download": path.exists(), "tqdm_class": progress_bar}
        check_cancelled()
        try:
            huggingface_hub.hf_hub_download(pin.repo, name, revision=pin.revision, local_dir=directory, **options)
        except Exception:
            check_cancelled()
            raise

    path = directory / name
    size = pin.get_file_size(name)
    if not path.is_file() or path.stat().st_size != size:
        _retry_transfer(pin, name, download_once)
    return path


def abort_xet_downloads() -> None:
    """Abort this process's Xet transfers. The Hub client does so on Ctrl-C only for a transfer on the main thread."""
    from huggingface_hub.utils._xet import abort_xet_session

    abort_xet_session()
