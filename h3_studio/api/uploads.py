"""Gradio's representation of files, and the rule that a request may name only files that were uploaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from h3_engine.errors import InputError
from h3_engine.settings import Settings
from h3_studio.service.server_directory import open_server_directory
from h3_studio.service.storage import FileStore

FILE_ROUTE = "/gradio_api/file="
_TEMP_DIRECTORY_VARIABLE = "GRADIO_TEMP_DIR"


def is_file_data(value: object) -> bool:
    """Return whether Gradio treats `value` as a file."""
    return isinstance(value, dict) and "path" in value and "meta" in value


def make_file_data(path: Path | str) -> dict[str, Any]:
    return {"path": str(path), "meta": {"_type": "gradio.FileData"}}


def get_file_url(path: Path) -> str:
    """Return the URL of `path` relative to the server's root URL, which Gradio prepends."""
    return FILE_ROUTE + quote(str(path))


def check_uploads(file_store: FileStore, value: Any) -> list[Path]:
    """Return every file in the JSON `value`. Raise for one that is not in `file_store`: Gradio would fetch a URL."""
    # Also recurse into file objects: Gradio looks inside one that fails its own validation.
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    nested_paths = [path for child in children for path in check_uploads(file_store, child)]
    return [file_store.resolve_upload(value["path"]), *nested_paths] if is_file_data(value) else nested_paths


def get_upload_path(field: str, value: Any, param: str | None = None) -> Path:
    """Return the path of a file object. `check_uploads` has validated every value of that shape, and no other."""
    if not is_file_data(value):
        message = f"{field} is not an uploaded file; send it with gradio_client.handle_file."
        raise InputError(message, code="not_an_upload", param=param)
    return Path(value["path"])


@contextmanager
def open_file_store(settings: Settings, server_name: str | None = None) -> Iterator[FileStore]:
    """Point Gradio at a private directory, and remove what dead servers left. Eviction starts with the service.

    With a `server_name`, the files and jobs of the previous server of that name are taken over. The directory cannot
    be shared, because Gradio serves any file in it to a client that knows the path.
    """
    configured_directory = os.environ.get(_TEMP_DIRECTORY_VARIABLE)
    with open_server_directory(
        settings, server_name, Path(configured_directory) if configured_directory else None
    ) as directory:
        file_store = FileStore(
            directory.file_root, settings.keep_seconds, settings.keep_mb * 2**20, directory.database_path
        )
        file_store.eviction_listeners.append(directory.remove_abandoned_files)
        directory.remove_abandoned_files()
        os.environ[_TEMP_DIRECTORY_VARIABLE] = str(file_store.root)
        try:
            yield file_store
        finally:
            file_store.stop_eviction()
            os.environ[_TEMP_DIRECTORY_VARIABLE] = configured_directory or ""
