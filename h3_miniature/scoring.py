"""Score a miniature: requests run through the Python API, and the detectors evaluate the mp4 files.

The prompts use held-out templates, and one subject in six is held out from transformer training.
"""

import logging
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
from PIL import Image

import h3_core
from h3_core import Keyframe, Model, Request, Settings, StreamRequest
from h3_engine import prompting
from h3_engine.geometry import CHUNK_FRAMES, FPS, count_audio_samples
from h3_engine.sampling import denoise
from h3_engine.settings import Precision
from h3_miniature import detectors, fine_tuning, prompts, scenes
from h3_miniature.scene_files import read_clip, write_scene
from h3_miniature.scenes import HEIGHT, WIDTH, Subject

CheckResults = Iterator[tuple[str, bool]]  # a metric's name, and whether one case passed
Scores = dict[str, list[bool]]  # all cases, by metric
_NUM_FRAMES, _STREAM_SECONDS = 124, 60
_CANVAS = f"{WIDTH}x{HEIGHT}"
_SPARSE_PRESET = 'version = 1\nsparse.fl2va = {steps = 30, attention = "sparse"}'


@dataclass(frozen=True)
class Trial:
    """The state of one check on one subject."""

    model: Model
    subject: Subject
    rng: random.Random
    directory: Path
    request_options: dict[str, Any]  # added to every request

    def sample_prompt(self, names_appearance: bool = True) -> str:
        return prompts.sample_sentence(self.subject, self.rng, names_appearance, prompts.HELD_OUT_TEMPLATES)

    def generate_clip(self, names_appearance: bool = True, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the frames and the audio. Half of the prompts go through the prompt rewriter."""
        options = {"canvas": _CANVAS, "seed": self.rng.getrandbits(31), **self.request_options, **options}
        request = Request(self.sample_prompt(names_appearance), **options)
        if self.rng.random() < 0.5:
            request = cast("Request", prompting.rewrite(self.model.plan(request), self.model.settings).request)
        self.model.generate(request, self.directory / "clip.mp4", self.directory / "clip.safetensors")
        return read_clip(self.directory / "clip.mp4")

    def write_input_image(self) -> tuple[np.ndarray, Path]:
        image = scenes.render_frames(scenes.sample_scene(self.subject, self.rng), np.arange(1))[0]
        Image.fromarray(image).save(self.directory / "input.png")
        return image, self.directory / "input.png"

    def write_input_video(self, num_frames: int = _NUM_FRAMES) -> Path:
        return write_scene(scenes.sample_scene(self.subject, self.rng), num_frames, self.directory / "input.mp4")

    def matches_subject(self, frames: np.ndarray) -> bool:
        return detectors.detect_subject(frames) == astuple(self.subject)


def _check_text(trial: Trial) -> CheckResults:
    frames, audio = trial.generate_clip()
    color, shape, direction = detectors.detect_subject(frames)
    yield "color", color == trial.subject.color
    yield "direction", direction == trial.subject.direction
    yield "shape", shape == trial.subject.shape
    yield from (("tone within two frames", matched) for matched in detectors.match_onsets(frames, audio))
    if trial.subject in scenes.HELD_OUT_SUBJECTS:
        yield "held-out subject: all three", trial.matches_subject(frames)


def _check_keyframes(trial: Trial) -> CheckResults:
    for name, index in (("first", 0), ("middle", trial.rng.randrange(24, 100)), ("last", _NUM_FRAMES - 1)):
        image, path = trial.write_input_image()
        options = {"keyframes": (Keyframe(index / FPS, path),)} if name == "middle" else {f"{name}_frame": path}
        frames, _ = trial.generate_clip(names_appearance=False, **options)
        yield f"{name} keyframe", detectors.matches_image(frames[index], image)


def _check_reference(trial: Trial) -> CheckResults:
    frames, _ = trial.generate_clip(names_appearance=False, references=(trial.write_input_image()[1],))
    yield "reference's color", detectors.detect_color(frames) == trial.subject.color


def _check_soundtrack(trial: Trial) -> CheckResults:
    frames, audio = trial.generate_clip(soundtrack=(path := trial.write_input_video()))
    expected = read_clip(path)[1]
    yield "soundtrack preserved", bool(np.square(audio - expected).sum() < 0.01 * np.square(expected).sum())
    yield from (("landing on the soundtrack's tone", matched) for matched in detectors.match_onsets(frames, audio))


def _check_extension(trial: Trial) -> CheckResults:
    latents_frames = len(trial.generate_clip(duration=2)[0])
    latents_path = (trial.directory / "clip.safetensors").rename(trial.directory / "saved.safetensors")
    video_frames = trial.rng.randrange(48, 65)
    video_path = trial.write_input_video(video_frames)
    for name, path, join_index in (("latents", latents_path, latents_frames), ("an mp4", video_path, video_frames)):
        frames, _ = trial.generate_clip(extend=path, duration=3)
        yield f"smooth join after {name}", detectors.is_smooth_at(frames, join_index)
    control_frames, _ = trial.generate_clip()  # `is_smooth_at` has no margin, so it sometimes fails even without a join
    for index in (latents_frames, video_frames):
        yield "the same frames of a clip with no join", detectors.is_smooth_at(control_frames, index)


def _check_retake(trial: Trial) -> CheckResults:
    start, end = 2 * CHUNK_FRAMES, 5 * CHUNK_FRAMES
    frames, audio = trial.generate_clip(source=(path := trial.write_input_video()), retake=(start / FPS, end / FPS))
    source_frames, source_audio = read_clip(path)
    frame_errors = np.delete(np.abs(frames.astype(np.int16) - source_frames).mean((1, 2, 3)), slice(start, end))
    retaken_samples = slice(count_audio_samples(start - 1), count_audio_samples(end + 1))
    audio_errors = np.delete(np.abs(audio - source_audio), retaken_samples, axis=1)
    yield "retake preserves the rest", bool(frame_errors.max() < 2 and audio_errors.max() < 0.05)  # both are re-encoded
    yield "retake keeps the subject", trial.matches_subject(frames[start:end])


def _check_stream(trial: Trial) -> CheckResults:
    request = StreamRequest(trial.sample_prompt(), _CANVAS, _STREAM_SECONDS, trial.rng.getrandbits(31))
    with trial.model.stream(request, trial.directory / "clip.mp4") as live:
        list(live)
    frames, audio = read_clip(trial.directory / "clip.mp4")
    detected = [detectors.detect_subject(segment) for segment in np.array_split(frames, _STREAM_SECONDS // 5)]
    expected = astuple(trial.subject)
    yield "stream keeps color and shape throughout", all(subject[:2] == expected[:2] for subject in detected)
    yield "stream keeps direction throughout", all(subject[2] == expected[2] for subject in detected)
    yield from (("stream's tone within two frames", matched) for matched in detectors.match_onsets(frames, audio))


# The names are also part of each trial's seed.
_CHECKS = {
    "text": _check_text,
    "keyframes": _check_keyframes,
    "reference": _check_reference,
    "soundtrack": _check_soundtrack,
    "extension": _check_extension,
    "retake": _check_retake,
    "stream": _check_stream,
}


def score_model(model: Model, check_name: str, num_trials: int, **request_options: Any) -> Scores:
    """Run a check on the first `num_trials` subjects of a fixed order. A check always makes the same requests."""
    scores = defaultdict(list)
    subjects = random.Random(0).sample(scenes.SUBJECTS, len(scenes.SUBJECTS))
    with tempfile.TemporaryDirectory() as directory:
        for index in range(num_trials):
            rng = random.Random(f"score {check_name} {index}")
            trial = Trial(model, subjects[index % len(subjects)], rng, Path(directory), request_options)
            for metric, passed in _CHECKS[check_name](trial):
                scores[metric].append(passed)
    return dict(scores)


def score_sparse(settings: Settings, num_trials: int, **request_options: Any) -> Scores:
    """Score 15 s clips at int8 with SPARSE_MIN_SEQ_LEN disabled, since the miniature's sequences are far shorter."""
    with tempfile.TemporaryDirectory() as directory, patch.object(denoise, "SPARSE_MIN_SEQ_LEN", 0):
        (presets_path := Path(directory, "presets.toml")).write_text(_SPARSE_PRESET)
        model = h3_core.load(replace(settings, quant=Precision.INT8, presets=presets_path), compiled=False)
        return score_model(model, "text", num_trials, preset="sparse", duration=15, **request_options)


def score_compiled(settings: Settings, num_trials: int) -> Scores:
    model = h3_core.load(settings)
    if not model.package.patched:
        for line in h3_core.build_package(model):
            logging.getLogger(__name__).info(line)
    usage_mark = model.package.mark()
    scores = score_model(model, "text", num_trials)
    return scores | {"ran compiled": [model.package.usage(usage_mark).compiled]}


def get_score_groups(settings: Settings, num_trials: int) -> dict[str, Callable[[], Scores]]:
    """Return each group's scoring function. The 5 s text groups make the same `num_trials` requests, the rest fewer."""
    load_model = cache(lambda precision: h3_core.load(replace(settings, quant=precision), compiled=False))

    def make_group(
        check_name: str, count: int, precision: Precision = Precision.FP32, **options: Any
    ) -> Callable[[], Scores]:
        return lambda: score_model(load_model(precision), check_name, count, **options)

    half, sixth = -(-num_trials // 2), -(-num_trials // 6)
    return {
        "text": make_group("text", num_trials),
        **{name: make_group(name, half) for name in ("keyframes", "reference", "soundtrack", "extension", "retake")},
        "stream": make_group("stream", sixth),
        "turbo": make_group("text", num_trials, preset="turbo"),
        "four-steps": make_group("text", num_trials, steps=4),  # without a LoRA
        "int8": make_group("text", num_trials, Precision.INT8),
        "compiled": partial(score_compiled, replace(settings, quant=Precision.FP32), num_trials),
        "long": make_group("text", sixth, duration=15),
        "sparse": partial(score_sparse, settings, sixth),
        "photos": partial(fine_tuning.score_image_training, replace(settings, quant=Precision.FP32), sixth),
        "first-frame": partial(fine_tuning.score_first_frame_training, replace(settings, quant=Precision.FP32)),
    }
