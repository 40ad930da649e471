"""A complete run: validate the inputs, encode the dataset, then train, with saving and resuming."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from h3_engine import geometry
from h3_engine.distributed.env import get_rank
from h3_engine.distributed.group import broadcast_object
from h3_engine.errors import GenerationError, InputError
from h3_engine.kernels.backend import select_backend
from h3_engine.lora.loader import read_adapter
from h3_engine.lora.types import LoraSet
from h3_engine.model.registry import TRANSFORMER_NAMES
from h3_engine.planning.loras import build_lora_set, read_loras
from h3_engine.schema.request import Lora
from h3_engine.schema.stream_config import FEW_STEP_KEY, STREAM_KEY, serialize_stream_config
from h3_engine.schema.validators import validate_prompt
from h3_engine.settings import Precision, Settings
from h3_engine.utils.atomic_files import is_disk_full
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.utils.paths import get_display_name
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.load import Weights, load_weights
from h3_engine.weights.source import open_checkpoint
from h3_train.clip import Clip
from h3_train.config import DEFAULT_RANK, TrainingConfig, read_config
from h3_train.dataset import format_names, read_dataset
from h3_train.encoding_cache import EncodingCache
from h3_train.lora import METADATA_KEY, METADATA_VERSION, TrainableLora, load_lora, save_comfyui_lora, save_lora
from h3_train.placement import BasePlacement
from h3_train.run_directory import DATASET_VERSION, DATASET_VERSION_KEY, RunDirectory
from h3_train.samples import write_samples
from h3_train.trainer import Trainer, average_losses
from h3_train.types import LogFn

_MAX_DEFAULT_HELD_OUT = 8
_MUTABLE_KEYS = ("steps", "save_every", "sample_prompts")  # may change on resume, as they affect no step's weights
_LOG_INTERVAL_SECONDS = 5


@dataclass(frozen=True)
class TrainingJob:
    """A run whose inputs are all read and validated. Preparing one loads no base weights and writes nothing."""

    config: TrainingConfig
    settings: Settings
    checkpoint: Checkpoint
    directory: RunDirectory
    cache: EncodingCache
    train_clips: list[Clip]
    held_out_clips: list[Clip]
    sample_prompts: list[Clip]
    initial_lora: TrainableLora | None
    teacher: TrainableLora | None
    adapter: LoraSet | None  # the frozen training adapter
    manifest: dict[str, Any]  # the content of run.json: everything that the trained weights depend on
    notes: list[str]  # for the user


def prepare_run(
    dataset_directory: Path,
    config_path: Path | None,
    output_directory: Path,
    settings: Settings,
    trigger: str | None = None,  # replaces the config's
) -> TrainingJob:
    directory = RunDirectory(output_directory)
    legacy_clip_names = directory.read_legacy_clip_names()
    settings, notes = _select_precision(settings, is_legacy_run=legacy_clip_names is not None)
    checkpoint = open_checkpoint(settings)
    if checkpoint.kind == "random":
        raise InputError("H3_MODEL_REPO=random has no weights to fine-tune; name a checkpoint.")
    config, config_warnings = read_config(config_path, checkpoint)
    if trigger is not None:
        config = replace(config, trigger=validate_prompt(trigger, "--trigger"))
    cache = EncodingCache(checkpoint, settings, config.transformer)
    adapter = _read_training_adapter(config, checkpoint, settings)

    initial_lora, teacher = (
        load_lora(path, checkpoint.configs[config.transformer], config.transformer) if path else None
        for path in (config.start, config.teacher)
    )
    config = replace(config, rank=_resolve_rank(config, initial_lora or teacher))

    clips, dataset_notes = read_dataset(dataset_directory, config, checkpoint, legacy_clip_names)
    held_out = _select_held_out(clips, config)
    notes += config_warnings + dataset_notes + _get_config_notes(config, config_path, dataset_directory, held_out)

    manifest = _build_manifest(config, checkpoint, cache, clips, adapter)
    if legacy_clip_names is None:
        manifest[DATASET_VERSION_KEY] = DATASET_VERSION
    else:
        notes.append(f"{directory.name} was started by an earlier version, so it keeps the clips that it had.")
    directory.check_resumable(manifest)
    first_clip = (held_out or clips)[0]
    prompts = (first_clip.caption,) if config.sample_prompts is None else config.sample_prompts
    return TrainingJob(
        config=config,
        settings=settings,
        checkpoint=checkpoint,
        directory=directory,
        cache=cache,
        train_clips=[clip for clip in clips if clip not in held_out],
        held_out_clips=held_out,
        sample_prompts=[_make_sample_prompt(prompt, first_clip, config) for prompt in prompts],
        initial_lora=initial_lora,
        teacher=teacher,
        adapter=adapter,
        manifest=manifest,
        notes=notes,
    )


def _select_precision(settings: Settings, is_legacy_run: bool) -> tuple[Settings, list[str]]:
    """Return the settings to train with, and a note if their precision differs."""
    if is_legacy_run and settings.quant.is_quantized:
        precision = Precision.BF16 if settings.device == "cuda" else Precision.FP32
        return replace(settings, quant=precision), [f"Training at {precision}, as when this run was started."]
    if settings.quant.is_quantized and settings.quant != Precision.INT8:
        return replace(settings, quant=Precision.INT8), [f"Training at int8, since {settings.quant} has no backward."]
    return settings, []


def _resolve_rank(config: TrainingConfig, source_lora: TrainableLora | None) -> int:
    if source_lora is None:
        return config.rank or DEFAULT_RANK
    if config.rank not in (None, source_lora.rank):
        raise InputError(f"rank is {config.rank}, and the LoRA to start from has {source_lora.rank}; remove rank.")
    return source_lora.rank


def _get_config_notes(
    config: TrainingConfig, config_path: Path | None, dataset_directory: Path, held_out: list[Clip]
) -> list[str]:
    notes = [f"Held out: {format_names([clip.name for clip in held_out]) or 'none, so there is no held-out loss'}."]
    if config_path is None and (unread := list(map(get_display_name, sorted(dataset_directory.glob("[!.]*.toml"))))):
        notes.append(f"Not read, since --config names no file: {format_names(unread)}.")
    if config.is_distillation and config.steps < config.critic_steps:
        notes.append(f"The student's first update is at step {config.critic_steps}, after the last step; raise steps.")
    return notes


def _read_training_adapter(config: TrainingConfig, checkpoint: Checkpoint, settings: Settings) -> LoraSet | None:
    if config.training_adapter is None:
        return None
    (lora,) = read_loras([Lora(config.training_adapter)], config.transformer, checkpoint, settings)
    if lora.adapter.base_transformer not in (None, config.transformer):
        usage = "without" if config.references else "with"
        raise InputError(f"{lora.name} is a training adapter for runs {usage} references; give the other one.")
    return build_lora_set([lora], config.transformer, checkpoint, settings)


def _make_sample_prompt(prompt: str, clip: Clip, config: TrainingConfig) -> Clip:
    """Return `prompt` with the size and the conditions of `clip`. The sample of an image is a video too."""
    if not clip.is_image:
        return replace(clip, caption=prompt)
    shape = clip.shape._replace(num_frames=config.num_frames)
    seq_len = clip.seq_len + geometry.count_clip_tokens(*shape)
    return Clip("sample", prompt, shape, references=clip.references, seq_len=seq_len)


def _select_held_out(clips: list[Clip], config: TrainingConfig) -> list[Clip]:
    count = min(_MAX_DEFAULT_HELD_OUT, (len(clips) + 6) // 10) if config.held_out is None else config.held_out
    if count >= len(clips):
        raise InputError(f"held_out is {count}, which leaves none of the {len(clips)} clips; give a smaller number.")
    return sorted(clips, key=lambda clip: compute_digest(clip.name))[:count]


def _build_manifest(
    config: TrainingConfig, checkpoint: Checkpoint, cache: EncodingCache, clips: list[Clip], adapter: LoraSet | None
) -> dict[str, Any]:
    values = asdict(config)
    values |= {f"sampling.{key}": value for key, value in values.pop("sampling").items()}
    values["references"] = config.references is not None  # the directory may move; its files count with the clips
    del values["training_adapter"]
    lora_digests = {"training_adapter": adapter and adapter.loras[0].adapter.sha256}
    for key in ("start", "teacher"):
        path = values.pop(key)
        lora_digests[key] = (
            path and read_adapter(path, config.transformer, checkpoint.configs[config.transformer]).sha256
        )
    return {
        "settings": {key: value for key, value in values.items() if key not in _MUTABLE_KEYS},
        "weights": {"the checkpoint": compute_digest(cache.fingerprints), **lora_digests},
        "clips": {
            clip.name: compute_digest(
                [clip.sha256, clip.caption, *(reference.file.sha256 for reference in clip.references)]
            )
            for clip in clips
        },
    }


def run_training(job: TrainingJob, log: LogFn) -> Path:
    """Train or resume, and return the LoRA's path. Under torchrun, every rank calls this in `open_process_group`."""
    directory, num_steps = job.directory, job.config.steps
    with directory.lock_for_writing(job.manifest) if get_rank() == 0 else nullcontext():
        state = directory.read_state()
        if state and state["step"] > num_steps:
            raise InputError(f"steps is {num_steps}, and {directory.name} is at step {state['step']}; raise steps.")
        if state and state["step"] == num_steps and directory.lora_path.exists():
            log(f"{directory.name} is already at step {num_steps}; raise steps to continue.")
            return directory.lora_path
        try:
            device = torch.device(job.settings.device)
            config = job.config
            unused_transformers = set(TRANSFORMER_NAMES) - {config.transformer}
            weights = load_weights(
                job.checkpoint, job.settings, log, backend=select_backend(device), deferred=unused_transformers
            )
            clips = [*job.train_clips, *job.held_out_clips]
            job.cache.encode_missing([*clips, *job.sample_prompts], weights, log)
            torch.cuda.empty_cache()  # the text encoder may have filled the GPU, and NCCL cannot use torch's cache
            placement = BasePlacement(weights, config, max(clip.seq_len for clip in clips), device, job.adapter)
            trainer = Trainer(placement.transformer, config, job.initial_lora, job.teacher, device)
            if state:
                trainer.load_state_dict(state)
                log(f"Resuming from step {trainer.step}.")
            del state
            _TrainingLoop(job, weights, placement, trainer, log).run_remaining_steps()
        except KeyboardInterrupt:
            log("Stopped. The same command resumes from the last save.")
            raise
        except torch.OutOfMemoryError:
            raise GenerationError("The GPU is out of memory; use a smaller canvas or duration, or more GPUs.") from None
        except Exception as error:
            if any(isinstance(cause, Exception) and is_disk_full(cause) for cause in (error, error.__context__)):
                raise GenerationError("The disk is full; free some space and run again to resume.") from error
            if isinstance(error, OSError):
                raise GenerationError(f"A file cannot be used ({error}); run again to resume.") from error
            raise
    return directory.lora_path


@dataclass(frozen=True)
class _TrainingLoop:
    job: TrainingJob
    weights: Weights
    placement: BasePlacement
    trainer: Trainer
    log: LogFn

    def run_remaining_steps(self) -> None:
        job, trainer = self.job, self.trainer
        config, saved_step = job.config, trainer.step
        broadcast_object(lambda: job.directory.truncate_losses(saved_step + 1 if saved_step else 0))
        if not saved_step:
            try:
                self._evaluate_lora()
            except FloatingPointError as error:
                raise GenerationError(f"The {error} is not finite before any training; check the weights.") from None
        elif saved_step == config.steps:  # the run is complete, but its LoRA file was deleted
            broadcast_object(self._save_checkpoint)
        while saved_step < config.steps:
            save_step = min((saved_step // config.save_every + 1) * config.save_every, config.steps)
            try:
                with self._place_for_training():
                    self._run_steps(save_step)
                self._evaluate_lora()  # before saving, so that diverged weights never replace good ones
            except FloatingPointError as error:
                failed_step = min(trainer.step + 1, save_step)
                raise _make_divergence_error(str(error), failed_step, saved_step, job.directory) from None
            broadcast_object(self._save_checkpoint)
            saved_step = save_step

    @contextmanager
    def _place_for_training(self) -> Iterator[None]:
        has_moments = all(optimizer.state for optimizer in self.trainer.optimizers.values())
        with self.placement.place_for_training(has_moments) as adapter_state:
            self.trainer.set_adapter_state(adapter_state)
            yield

    def _run_steps(self, last_step: int) -> None:
        job, trainer = self.job, self.trainer
        first_step = trainer.step + 1
        unlogged_losses = []
        last_log_time = time.monotonic()
        for step in range(first_step, last_step + 1):
            batch = [job.train_clips[index] for index in trainer.get_batch_indices(len(job.train_clips))]
            unlogged_losses.append(trainer.train_step(map(job.cache.load_example, batch)))
            self._record_losses(unlogged_losses[-1])
            seconds = time.monotonic() - last_log_time
            if seconds >= _LOG_INTERVAL_SECONDS or step in (first_step, last_step):
                self._log_progress(average_losses(unlogged_losses), seconds / len(unlogged_losses))
                unlogged_losses = []
                last_log_time = time.monotonic()

    def _evaluate_lora(self) -> None:
        job, trainer = self.job, self.trainer
        if job.held_out_clips:
            with self._place_for_training():
                loss = trainer.objective.evaluate_held_out(list(map(job.cache.load_example, job.held_out_clips)))
            if not math.isfinite(loss):
                raise FloatingPointError("held-out loss")
            self._record_losses({"held_out": loss})
            metric = "distance to the teacher" if job.config.is_distillation else "loss"
            self.log(f"Step {trainer.step}: held-out {metric} {loss:.4f}")
        directory = job.directory.samples_directory
        write_samples(trainer, job.sample_prompts, job.cache, self.weights, self.placement, directory)

    def _save_checkpoint(self) -> None:
        config, directory, step = self.job.config, self.job.directory, self.trainer.step
        header = {"version": METADATA_VERSION, "objective": config.objective, "step": step, **asdict(config.sampling)}
        metadata = {METADATA_KEY: json.dumps(header)}
        if config.is_causal or config.is_distillation:
            metadata |= serialize_stream_config(config.sampling, STREAM_KEY if config.is_causal else FEW_STEP_KEY)
        for path in (directory.get_step_lora_path(step), directory.lora_path):
            save_lora(self.trainer.student, path, metadata, config.transformer)
        save_comfyui_lora(self.trainer.student, directory.comfyui_lora_path, metadata, config.transformer)
        directory.write_state(self.trainer.state_dict())
        self.log(f"Step {step}: saved {directory.get_step_lora_path(step).name}")

    def _record_losses(self, losses: dict[str, float]) -> None:
        if get_rank() == 0:
            self.job.directory.append_losses(self.trainer.step, losses)

    def _log_progress(self, losses: dict[str, float], step_seconds: float) -> None:
        step, num_steps = self.trainer.step, self.job.config.steps
        summary = ", ".join(f"{name} {value:.4f}" for name, value in losses.items())
        minutes_left = (num_steps - step) * step_seconds / 60
        self.log(f"Step {step} of {num_steps}: {summary}; {step_seconds:.2f} s per step, {minutes_left:.0f} min left")


def _make_divergence_error(quantity: str, step: int, saved_step: int, directory: RunDirectory) -> GenerationError:
    problem = f"Training stopped at step {step}, where the {quantity} is not finite."
    if not saved_step:
        return GenerationError(f"{problem} Nothing was saved yet; lower learning_rate and run again.")
    return GenerationError(
        f"{problem} {directory.get_step_lora_path(saved_step).name} in {directory.name} is the last good save; set "
        "start to it, lower learning_rate, and give -o a new directory."
    )
