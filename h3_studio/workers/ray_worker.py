"""The body of a Ray actor: one loaded model on one GPU. It shares no directory with the server."""

import logging
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from h3_engine.utils.library_imports import configure_minimal_imports

with configure_minimal_imports():  # Ray imports this module first in a new worker process
    import h3_core

from h3_engine.errors import GenerationError, H3Error
from h3_engine.pipeline.prompt_channel import write_prompt
from h3_engine.settings import Precision
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.weights.checkpoint import Checkpoint
from h3_studio.workers.local import LocalExecutor, translate_device_errors
from h3_studio.workers.task_transfer import PackedMessage, ServerFile, WorkerFileCache

logger = logging.getLogger(__name__)


def compute_checkpoint_digest(checkpoint: Checkpoint) -> str:
    """Identify what a plan assumes of the weights."""
    return compute_digest([checkpoint.name, dict(checkpoint.configs)])


class RayWorker:
    """`stop_task` and `send_prompt` are called on a second thread while `run_task` runs.

    Messages are bytes from the standard pickler, because Ray's own would return read-only arrays.
    """

    def __init__(self) -> None:
        self._stopped_call_id: str | None = None
        self._prompt_channel: Path | None = None

    def load_model(self, model_repo: str, quant: Precision, checkpoint_digest: str) -> H3Error | None:
        """Load the server's model with this machine's other settings. Return the error, if there is one."""
        try:
            with translate_device_errors():
                self._model = h3_core.load(replace(h3_core.read_settings(), model_repo=model_repo, quant=quant))
                self._model.engine.embedding_store = None  # as in GenerationService
        except H3Error as error:
            return error
        self._file_cache = WorkerFileCache(self._model.settings.cache / "worker-files")
        if compute_checkpoint_digest(self._model.checkpoint) != checkpoint_digest:
            return H3Error("A worker has other weights than the server; set the same H3_* variables on every machine.")
        return None

    def list_missing_files(self, files: tuple[ServerFile, ...]) -> list[ServerFile]:
        return [file for file in files if self._file_cache.find_file(file) is None]

    def write_chunk(self, file: ServerFile, offset: int, chunk: bytes) -> None:
        self._file_cache.write_chunk(file, offset, chunk)

    def run_task(self, call_id: str, message: PackedMessage, accepts_prompts: bool) -> Iterator[bytes]:
        """Yield the events of the (task, context) in `message`, and then an H3Error if the task failed."""
        try:
            with tempfile.TemporaryDirectory(prefix="h3-prompts-") as directory, translate_device_errors():
                task, context = self._file_cache.unpack_message(message)
                self._prompt_channel = Path(directory, "prompt") if accepts_prompts else None
                context = replace(context, prompt_channel=self._prompt_channel)
                with closing(self._model.run_task(task, context)) as events:
                    for event in events:
                        if call_id == self._stopped_call_id:
                            return
                        yield pickle.dumps(event, protocol=5)
        except H3Error as error:
            yield pickle.dumps(error)
        except Exception as error:  # a CUDA error, for example, breaks every later call in this process
            logger.exception("A task failed.")
            yield pickle.dumps(WorkerFailure(f"The run failed on the GPU ({type(error).__name__}); try again."))

    def stop_task(self, call_id: str) -> None:
        self._stopped_call_id = call_id

    def send_prompt(self, message: bytes) -> None:
        if self._prompt_channel is not None:
            write_prompt(self._prompt_channel, *pickle.loads(message))

    def verify_accuracy(self) -> Iterator[Any]:
        try:
            yield from map(pickle.dumps, LocalExecutor(self._model).verify_accuracy())
        except H3Error as error:
            yield pickle.dumps(error)


class WorkerFailure(GenerationError):
    """An unexpected error, after which the worker is replaced."""
