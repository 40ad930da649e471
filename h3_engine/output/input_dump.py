"""Shows a request's inputs as the model receives them: cropped, scaled and resampled."""

import re
import wave
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from h3_engine.errors import InputError
from h3_engine.geometry import SAMPLE_RATE
from h3_engine.plan.conditions import Condition
from h3_engine.plan.plans import Plan
from h3_engine.utils.paths import get_display_name

_DUMP_FILE_NAME = re.compile(
    r"(first-frame|last-frame|mask|keyframe\d+|ref\d+(-\d{4})?|(source|extend)-\d{4})\.png"
    r"|(ref\d+|extend|sound\d+)\.wav"
)


def save_inputs(plan: Plan, directory: Path | str) -> list[Path]:
    """Write the images and audio of every condition, and return their paths. No existing file is replaced.

    Each shot of a storyboard gets a subdirectory.
    """
    if not plan.shots:
        return _save_conditions(plan.conditions, Path(directory))
    paths = []
    for number, shot in enumerate(plan.shots, 1):
        conditions = [condition for index in shot.task_range for condition in plan.tasks[index].conditions]
        paths += _save_conditions(conditions, Path(directory, f"shot{number}"))
    return paths


def _save_conditions(conditions: Iterable[Condition], directory: Path) -> list[Path]:
    contents: dict[Path, np.ndarray] = {}
    for condition in conditions:
        contents |= {directory / f"{stem}.png": image for stem, image in condition.iter_images()}
        contents |= {directory / f"{stem}.wav": waveform for stem, waveform in condition.iter_waveforms()}
    name = get_display_name(directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Such a file may be the user's own input, or be left from another request and be mistaken for this one's.
        for path in sorted(directory.iterdir()):
            if path in contents or _DUMP_FILE_NAME.fullmatch(path.name):
                raise InputError(f"{name} already holds {path.name}; save the inputs to a new directory.")
        for path, content in contents.items():
            if path.suffix == ".wav":
                _write_wav(path, content)
            else:
                Image.fromarray(content).save(path, compress_level=1)
    except OSError as error:
        raise InputError(f"{name} cannot be written ({error.strerror}); choose another.") from None
    return list(contents)


def _write_wav(path: Path, waveform: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((waveform.T * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
