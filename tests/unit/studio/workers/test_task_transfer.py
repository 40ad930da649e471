from dataclasses import replace

import pytest

from h3_core import GenerationError, Lora, Request
from h3_engine.pipeline.task_context import TaskContext
from h3_studio.workers import task_transfer
from h3_studio.workers.task_transfer import WorkerFileCache, pack_message
from tests.support.generation import generate_latents, have_equal_latents
from tests.support.servers import write_test_lora

REQUEST = Request("A fox.", canvas="32x32", duration=2, steps=1, seed=1)


def run_task(model, task):
    return next(event for event in model.run_task(task, TaskContext()) if hasattr(event, "video"))


def test_worker_without_servers_disk_runs_lora(model, tmp_path, monkeypatch):
    monkeypatch.setattr(task_transfer, "_CHUNK_BYTES", 1000)
    lora_path, cache = write_test_lora(tmp_path / "style.safetensors"), WorkerFileCache(tmp_path / "worker")
    request = replace(REQUEST, loras=(Lora(lora_path),))
    expected = generate_latents(model, request)
    message = pack_message(model.plan(request).tasks[0])
    (file,) = message.files
    assert cache.find_file(file) == lora_path

    chunks = list(file.iter_chunks())
    lora_path.unlink()
    for offset, chunk in chunks:
        assert cache.find_file(file) is None
        cache.write_chunk(file, offset, chunk)
    assert have_equal_latents(run_task(model, cache.unpack_message(message)), expected)


def test_lora_that_changed_after_planning_is_rejected(model, tmp_path):
    lora_path = write_test_lora(tmp_path / "style.safetensors")
    (task,) = model.plan(replace(REQUEST, loras=(Lora(lora_path),))).tasks
    lora_path.write_bytes(lora_path.read_bytes() + b" ")
    with pytest.raises(GenerationError, match="was changed or removed"):
        run_task(model, WorkerFileCache(tmp_path / "worker").unpack_message(pack_message(task)))
