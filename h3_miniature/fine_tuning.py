"""Scores `h3 train` on the miniature: a color learned from a few images, and training on first frames."""

import json
import logging
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import h3_core
from h3_core import Lora, Request, Settings
from h3_miniature import detectors, scenes
from h3_miniature.scene_files import read_clip, write_scene
from h3_train.run import prepare_run, run_training

_TRIGGER = "ohwx"
_NEW_COLOR = (1, 1, 1)  # white, which no training scene has
_NUM_IMAGES, _NUM_CLIPS, _NUM_CLIP_FRAMES = 8, 16, 39
_COMMON_CONFIG = "version = 1\nrank = 16\nsample_prompts = []\n"
# An image has few tokens, so it is trained at less noise than H3's shift would give.
_IMAGE_CONFIG = f'steps = 300\nlearning_rate = 1e-3\nheld_out = 0\ntrigger = "{_TRIGGER}"\nsampling.video_shift = 3\n'
_FIRST_FRAME_CONFIG = "steps = 150\nlearning_rate = 5e-4\nheld_out = 4\nfirst_frame = true\n"

_logger = logging.getLogger(__name__)


def score_image_training(settings: Settings, num_trials: int) -> dict[str, list[bool]]:
    """Train on images of a white shape, and check the color of generated videos with and without the LoRA."""
    rng = random.Random(0)
    scores = {}
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for index in range(_NUM_IMAGES):
            scene = scenes.sample_scene(rng.choice(scenes.SUBJECTS), rng)
            brightness = scenes.render_frames(scene, np.arange(1))[0].max(axis=-1, keepdims=True)
            Image.fromarray(brightness * np.array(_NEW_COLOR, np.uint8)).save(directory / f"{index}.png")
            (directory / f"{index}.txt").write_text(f"A {_TRIGGER} {scene.subject.shape}.")
        lora_path = _train_lora(directory, _IMAGE_CONFIG, settings) / "lora.safetensors"
        model = h3_core.load(settings, compiled=False)

        def is_mostly_new_color(seed: int, loras: tuple[Lora, ...]) -> bool:
            prompt = f"A {_TRIGGER} {scenes.SHAPES[seed % 2]} bounces to the left."
            model.generate(Request(prompt, duration=2, seed=seed, loras=loras), directory / f"{seed}-{len(loras)}.mp4")
            frames, _ = read_clip(directory / f"{seed}-{len(loras)}.mp4")
            pixels = frames[detectors.get_foreground(frames)] > 127
            fraction = (pixels == _NEW_COLOR).all(1).mean()
            _logger.info("With %d LoRAs, %.0f%% of the shape has the new color.", len(loras), 100 * fraction)
            return bool(fraction > 0.5)

        for metric, loras in (
            ("mostly white without the LoRA", ()),
            ("mostly white with the LoRA", (Lora(lora_path),)),
        ):
            scores[metric] = [is_mostly_new_color(seed, loras) for seed in range(num_trials)]
    return scores


def score_first_frame_training(settings: Settings) -> dict[str, list[bool]]:
    """Train on clips that all move left. Their caption is only the trigger, so the first frame gives the rest."""
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for index in range(_NUM_CLIPS):
            subject = replace(rng.choice(scenes.SUBJECTS), direction="left")
            write_scene(scenes.sample_scene(subject, rng), _NUM_CLIP_FRAMES, directory / f"{index}.mp4")
        run_directory = _train_lora(directory, f'{_FIRST_FRAME_CONFIG}trigger = "{_TRIGGER}"\n', settings)
        records = map(json.loads, (run_directory / "losses.jsonl").read_text().splitlines())
        before, *_, after = (record["held_out"] for record in records if "held_out" in record)
    _logger.info("Held-out loss: %.4f before and %.4f after.", before, after)
    return {"held-out loss falls": [after < before]}


def _train_lora(directory: Path, config_text: str, settings: Settings) -> Path:
    """Train on the files in `directory`, and return the run's directory."""
    (directory / "run.toml").write_text(_COMMON_CONFIG + config_text)
    job = prepare_run(directory, directory / "run.toml", directory / "run", settings)
    return run_training(job, _logger.debug).parent
