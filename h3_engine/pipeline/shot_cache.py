"""The disk cache of a storyboard's tasks. A hit replays the task's events bit for bit, without a GPU.

The key is a hash of the task, of the latents and frames that it continues, and of the model. An entry is one npz file,
whose checksums turn damage into a miss.

An estimate decodes no input, so it cannot compute that key. It reads an alias instead: a file that holds an entry's
name, under a key that a PlanSummary determines. No result depends on an alias.
"""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

from h3_engine.distributed.group import broadcast_object
from h3_engine.geometry import CHUNK_FRAMES
from h3_engine.lora.types import LoraSet
from h3_engine.media.raw_frames import LosslessEncoder, iter_lossless_frames
from h3_engine.pipeline.clip import get_appended_latents
from h3_engine.pipeline.engine import Engine
from h3_engine.pipeline.task_context import ContinuationState, TaskContext, TaskEvent, TaskRunner
from h3_engine.plan.plans import Plan, PlanSummary, ShotCacheSpec
from h3_engine.plan.tasks import ClipTask, Task
from h3_engine.schema.events import DecodedAudio, DecodedFrames, Latents, Progress, TaskFinished
from h3_engine.schema.options import replace_input_files
from h3_engine.schema.request import Request
from h3_engine.settings import Precision
from h3_engine.utils.atomic_files import write_atomically
from h3_engine.utils.disk_cache import evict_entries
from h3_engine.weights.checkpoint import Checkpoint

_VERSION = 2  # increase it when the format, or the output of a given task, changes
_MIN_EVICTION_AGE_SECONDS = 60  # a newer file may be another process's unfinished entry
_SAMPLED_BYTES = 2**16  # from the start of an input file, for an alias
_READ_ERRORS = (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile)


def compute_model_digest(checkpoint: Checkpoint, precision: Precision) -> str:
    """Identify the weights without reading them: by their commit, or by their files' sizes and modification times."""
    metadata = {
        field.name: getattr(checkpoint, field.name) for field in fields(checkpoint) if field.name != "processor"
    }
    weight_files = sorted(checkpoint.directory.glob("*/*.safetensors"))
    tensor_files = (single_file.file for single_file in checkpoint.files.values())
    weight_files += [file.location / file.path for file in tensor_files if isinstance(file.location, Path)]
    return _compute_digest([_VERSION, metadata | {"directory": weight_files}, precision])


def find_cached_tasks(spec: ShotCacheSpec, tasks: Sequence[ClipTask]) -> frozenset[int]:
    """Return the indices of the tasks that have an entry, without reading its frames."""
    indices = set[int]()
    previous_digest = None
    for index, task in enumerate(tasks):
        path = _get_entry_path(spec, task, previous_digest)
        previous_digest = None  # unless this task has an entry
        with suppress(*_READ_ERRORS), _open_entry(path) as arrays:
            previous_digest = arrays["output_digest"].item()
            indices.add(index)
    return frozenset(indices)


def compute_alias_names(spec: ShotCacheSpec, summary: PlanSummary) -> tuple[str, ...]:
    """Return the file name of each task's alias. An input file counts by its size and its first bytes."""

    @cache
    def sample_file(path: Path) -> tuple[int, np.ndarray]:
        with path.open("rb") as file:
            return path.stat().st_size, np.frombuffer(file.read(_SAMPLED_BYTES), np.uint8)

    film = summary.request
    names = list[str]()
    assert isinstance(film, Request)
    for shot in summary.shots:
        # The workloads hold the resolved LoRAs, preset and steps.
        request = replace(shot.request, loras=(), preset=None, steps=None, embed_prompt=False)
        soundtrack = film.soundtrack and [sample_file(film.soundtrack), film.soundtrack_start, shot.start_frame]
        inputs = _compute_digest([spec.model_digest, replace_input_files(request, sample_file), soundtrack])
        for index in shot.task_range:
            follows_cut = shot.transition == "cut" and index == shot.task_range.start
            names.append(f"{_compute_digest([inputs, summary.workloads[index], follows_cut or names[-1]])}.alias")
    return tuple(names)


def estimate_cached_tasks(spec: ShotCacheSpec, summary: PlanSummary) -> frozenset[int]:
    """Like `find_cached_tasks`, from the aliases that earlier runs wrote."""
    indices = set[int]()
    for index, name in enumerate(compute_alias_names(spec, summary)):
        with suppress(*_READ_ERRORS):
            if (spec.directory / (spec.directory / name).read_text()).is_file():
                indices.add(index)
    return frozenset(indices)


def run_cached_task(
    engine: Engine, plan: Plan, run_task: TaskRunner, task: Task, context: TaskContext
) -> Generator[TaskEvent, None, None]:
    """Replay `task` from the cache, or run it with `run_task` and add it."""
    spec = plan.shot_cache
    assert isinstance(task, ClipTask)
    assert spec is not None
    continuation = context.continuation.drop_conditions()
    context = replace(context, continuation=continuation, next_task_kind="window")
    if engine.is_secondary_rank:  # rank 0 has the cache, and sends the overlap with the other conditions
        is_hit = broadcast_object(lambda: False)
        yield from [TaskFinished({}, (), cached=True)] if is_hit else run_task(task, context)
        return
    path = _get_entry_path(spec, task, _compute_digest([continuation.previous_latents, continuation.tail_frames]))
    entry = _read_entry(path)
    if engine.sequence_parallel:
        broadcast_object(lambda: entry is not None)
    if entry is None:
        yield from _record_task(run_task(task, context), lambda entry: _write_entry(spec, path, entry))
    else:
        yield from _replay_task(entry, task, continuation)
    with suppress(OSError):
        (spec.directory / plan.alias_names[context.task_index]).write_text(path.name)


@dataclass(frozen=True)
class _Entry:
    latents: Latents  # of the whole window
    waveform: np.ndarray
    packets: list[bytes]  # of the frames
    finished: TaskFinished
    tail_frames: torch.Tensor | None  # see `ContinuationState`


def _record_task(
    events: Generator[TaskEvent, None, None], write_entry: Callable[[_Entry], None]
) -> Iterator[TaskEvent]:
    latents, waveform, encoder, finished, tail_frames = None, None, None, None, None
    with closing(events):
        for event in events:
            match event:
                case ContinuationState():
                    latents, tail_frames = event.previous_latents, event.tail_frames
                case DecodedAudio():
                    waveform = event.waveform
                case DecodedFrames():
                    encoder = encoder or LosslessEncoder((event.yuv.shape[2], event.yuv.shape[1] * 2 // 3))
                    encoder.add_frames(event.yuv)
                case TaskFinished():
                    finished = event  # delayed, so that the entry is written after the GPU is released
                    continue
            yield event
    if latents is None or waveform is None or encoder is None or finished is None:
        return
    try:
        write_entry(_Entry(latents, waveform, encoder.flush_packets(), finished, tail_frames))
    except OSError as error:
        warning = f"A shot could not be cached ({error.strerror}), so the next run generates it again."
        finished = replace(finished, warnings=(*finished.warnings, warning))
    yield finished


def _replay_task(entry: _Entry, task: ClipTask, previous: ContinuationState) -> Iterator[TaskEvent]:
    num_decoded = 0
    num_frames = len(task.window.output_range)
    yield get_appended_latents(task, entry.latents)
    yield DecodedAudio(entry.waveform)
    for frames in batched(iter_lossless_frames(entry.packets), CHUNK_FRAMES):
        yield DecodedFrames(np.stack(frames))
        yield Progress("decode", num_decoded := num_decoded + len(frames), num_frames)
    yield replace(previous, previous_latents=entry.latents, tail_frames=entry.tail_frames)
    yield entry.finished


def _get_entry_path(spec: ShotCacheSpec, task: ClipTask, previous_output_digest: str | None) -> Path:
    key = _compute_digest([spec.model_digest, task, None if task.overlap is None else previous_output_digest])
    return spec.directory / f"{key}.npz"


@contextmanager
def _open_entry(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    with path.open("rb") as file, np.load(file) as arrays:  # given a path, NumPy leaves a damaged file open
        yield arrays


def _read_entry(path: Path) -> _Entry | None:
    try:
        with _open_entry(path) as arrays:
            approximations, compiled = json.loads(arrays["finished"].item())
            packets = [part.tobytes() for part in np.split(arrays["packets"], np.cumsum(arrays["packet_sizes"])[:-1])]
            finished = TaskFinished({}, tuple(approximations), compiled, cached=True)
            latents = Latents(arrays["video"], arrays["audio"])
            tail_frames = torch.tensor(arrays["tail_frames"])
            entry = _Entry(latents, arrays["waveform"], packets, finished, tail_frames if len(tail_frames) else None)
    except _READ_ERRORS:
        return None
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)
    return entry


def _write_entry(spec: ShotCacheSpec, path: Path, entry: _Entry) -> None:
    with write_atomically(path, fsync=False) as temp_path:
        np.savez(
            temp_path,
            video=entry.latents.video,
            audio=entry.latents.audio,
            waveform=entry.waveform,
            tail_frames=np.empty(0) if entry.tail_frames is None else entry.tail_frames.numpy(),
            packets=np.frombuffer(b"".join(entry.packets), np.uint8),
            output_digest=_compute_digest([entry.latents, entry.tail_frames]),
            packet_sizes=[len(packet) for packet in entry.packets],
            finished=json.dumps([entry.finished.approximations, entry.finished.compiled]),
        )
    evict_entries(
        spec.directory,
        max_bytes=spec.max_bytes,
        min_age_seconds=_MIN_EVICTION_AGE_SECONDS,
        max_age_seconds=spec.max_age_seconds,
    )


def _compute_digest(root: Any) -> str:
    """Hash nested dataclasses, containers and arrays by value, so that a new field of a task cannot be forgotten."""
    digest = hashlib.sha256()

    def add_value(value: Any) -> None:
        digest.update(f"<{type(value).__name__}>".encode())
        if isinstance(value, torch.Tensor):
            add_value([str(value.dtype), value.shape, value.contiguous().view(torch.uint8).numpy()])
        elif isinstance(value, np.ndarray):
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).data)
        elif isinstance(value, LoraSet):  # its other fields depend on paths, and on whether the weights are loaded
            for lora in value.loras:
                scales = repr({target.name: target.scale for target in lora.adapter.targets})
                add_value([lora.adapter.sha256, lora.strengths, lora.adaln_table, scales])
        elif isinstance(value, Path) and value.is_file():
            add_value([value.name, value.stat().st_size, value.stat().st_mtime_ns])
        elif is_dataclass(value):
            add_value({field.name: getattr(value, field.name) for field in fields(value)})
        elif isinstance(value, Mapping | list | tuple):
            digest.update(f"{len(value)}".encode())
            for item in value.items() if isinstance(value, Mapping) else value:
                add_value(item)
        else:
            digest.update(repr(value).encode())

    add_value(root)
    return digest.hexdigest()
