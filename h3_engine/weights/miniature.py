"""The miniature: a small trained checkpoint with H3's classes, files and geometry, shipped in trained/."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import diffusers
from transformers import Qwen3VLForConditionalGeneration

from h3_engine.utils.atomic_files import create_directory_once, write_json
from h3_engine.weights.configs import DIFFUSERS_CLASSES, SCHEDULER_SHIFTS

VERSION = 5  # increment when the files in trained/ change
TRAINED_DIRECTORY = Path(__file__).with_name("trained")
MARKER_FILE = "miniature.json"  # written by `python -m h3_miniature train` once everything but the adapters is trained
PRESETS_FILE, STREAM_LORA_FILE = "presets.toml", "stream.safetensors"  # next to MARKER_FILE


def get_miniature_path(cache: Path) -> Path:
    return cache.resolve() / f"miniature-v{VERSION}"


def install_miniature(cache: Path) -> Path:
    """Copy the miniature into `cache` once, and add diffusers' pipeline index, which contains the absolute path."""
    directory = get_miniature_path(cache)

    def copy_files(temp_directory: Path) -> None:
        shutil.copytree(TRAINED_DIRECTORY, temp_directory, copy_function=shutil.copyfile, dirs_exist_ok=True)
        write_pipeline_index(temp_directory, str(directory), ("text_encoder", *DIFFUSERS_CLASSES))

    return create_directory_once(directory, copy_files)


def write_pipeline_index(directory: Path, location: str, components: Iterable[str]) -> None:
    """Write modular_model_index.json, which makes diffusers load the `components` from `location`."""
    type_hints = {"tokenizer": ["transformers", "Qwen2Tokenizer"], "processor": ["transformers", "Qwen3VLProcessor"]}
    type_hints |= {name: ["diffusers", "MiniMaxH3Scheduler"] for name in SCHEDULER_SHIFTS}
    for component in components:
        model_class = DIFFUSERS_CLASSES.get(component, Qwen3VLForConditionalGeneration)
        type_hints[component] = [model_class.__module__.partition(".")[0], model_class.__name__]
    index: dict[str, Any] = {
        "_class_name": "MiniMaxH3ModularPipeline",
        "_blocks_class_name": "MiniMaxH3Blocks",
        "_diffusers_version": diffusers.__version__,
    }
    for name, hint in type_hints.items():
        index[name] = [*hint, {"type_hint": hint, "pretrained_model_name_or_path": location, "subfolder": name}]
    write_json(directory / "modular_model_index.json", index)
