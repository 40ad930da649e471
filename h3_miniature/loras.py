"""The miniature's `turbo` and streaming LoRAs, distilled from prompts alone by the code of `h3 train`."""

import logging
import math
import random
import shutil
from functools import partial
from pathlib import Path

from h3_engine.settings import Precision, Settings
from h3_engine.utils.atomic_files import create_directory_once, write_atomically
from h3_engine.weights.miniature import PRESETS_FILE, STREAM_LORA_FILE
from h3_miniature.prompts import sample_training_prompt
from h3_miniature.scenes import TRAIN_SUBJECTS
from h3_miniature.text_encoder import PROMPT_SCENES
from h3_train.run import prepare_run, run_training

_NUM_PROMPTS, _NUM_STUDENT_UPDATES, _CRITIC_STEPS = 120, 100, 3
_TURBO_LORA_FILE, _TURBO_SAMPLING = "turbo.safetensors", "steps = 4\nvideo_shift = 7\n"
_COMMON_CONFIG = f"""version = 1
rank = 16
learning_rate = 5e-5
critic_learning_rate = 3e-4
critic_steps = {_CRITIC_STEPS}
duration = 2.3
held_out = 0
sample_prompts = []
"""
# With so few tokens, H3's shifts would leave the last step too noisy to resolve the shape.
_CONFIGS_BY_FILE = {
    STREAM_LORA_FILE: 'objective = "self-forcing"\n[sampling]\nvideo_shift = 2\naudio_shift = 1\n',
    _TURBO_LORA_FILE: f'objective = "few-step"\n[sampling]\n{_TURBO_SAMPLING}',
}


def train_loras(directory: Path, device: str, scale: float) -> None:
    # The presets come first. Without them, the checkpoint of an interrupted run would download H3's `turbo` LoRA.
    tables = (f'[turbo.{mode}]\nlora = "{_TURBO_LORA_FILE}"\n{_TURBO_SAMPLING}' for mode in ("fl2va", "ref2va"))
    (directory / PRESETS_FILE).write_text("\n".join(["version = 1\n", *tables]))
    state_directory = directory / "training"
    num_prompts = math.ceil(_NUM_PROMPTS * min(scale, 1))
    prompt_directory = create_directory_once(state_directory / "prompts", partial(_write_prompts, num_prompts))
    settings = Settings(str(directory), Precision.FP32, device, state_directory / "cache")
    num_steps = _CRITIC_STEPS * math.ceil(_NUM_STUDENT_UPDATES * scale)
    for file_name, config_text in _CONFIGS_BY_FILE.items():
        if (directory / file_name).exists():
            continue
        config_path = (state_directory / file_name).with_suffix(".toml")
        config_path.write_text(f"{_COMMON_CONFIG}steps = {num_steps}\n{config_text}")
        job = prepare_run(prompt_directory, config_path, config_path.with_suffix(""), settings)
        lora_path = run_training(job, logging.getLogger(__name__).info)
        with write_atomically(directory / file_name) as temp_path:
            shutil.copyfile(lora_path, temp_path)


def _write_prompts(count: int, directory: Path) -> None:
    rng = random.Random(0)
    for index in range(count):
        subject = TRAIN_SUBJECTS[index % len(TRAIN_SUBJECTS)]
        (directory / f"{index}.txt").write_text(sample_training_prompt(subject, PROMPT_SCENES["text"], rng))
