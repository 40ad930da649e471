"""A random miniature checkpoint, written once per test run and shared by all workers and subprocesses.

It replaces the trained miniature in the cache. All of its weights are random, so every branch affects the output.

    make_settings()                                # the run's shared cache, so conversion also happens once
    make_settings(tmp_path, quant="int8")          # a separate cache that already contains the miniature
    subprocess.run([...], env=make_environment(H3_QUANT="int8"))
"""

import functools
import os

import torch

from benchmarks.synthetic_weights import write_random_checkpoint
from h3_engine.settings import MINIATURE, Settings
from h3_engine.utils.atomic_files import create_directory_once
from h3_engine.weights.configs import get_test_configs
from h3_engine.weights.miniature import get_miniature_path, write_pipeline_index
from tests.support.cache import get_run_directory


@functools.cache
def get_miniature_directory():
    """Return the shared checkpoint's directory. Copy it before modifying it."""
    directory = get_miniature_path(get_run_directory())

    def write_checkpoint(temp_directory):
        write_random_checkpoint(temp_directory, seed=0)
        write_pipeline_index(temp_directory, str(directory), get_test_configs())

    return create_directory_once(directory, write_checkpoint)


def _prepare_cache(cache):
    miniature = get_miniature_directory()
    if cache is None:
        return get_run_directory()
    cache.mkdir(parents=True, exist_ok=True)
    if not (cache / miniature.name).exists():
        (cache / miniature.name).symlink_to(miniature)
    return cache


def make_settings(cache=None, **fields):
    """Return settings for the miniature at fp32 on the CPU, with `fields` as overrides."""
    fields = {"model_repo": MINIATURE, "quant": "fp32", "device": "cpu"} | fields
    return Settings(cache=_prepare_cache(cache), **fields | {"model_repo": str(fields["model_repo"])})


def make_environment(cache=None, **variables):
    """Return the equivalent of `make_settings` for a subprocess. The caller's H3_* variables are not inherited."""
    defaults = {"H3_CACHE": _prepare_cache(cache), "H3_MODEL_REPO": MINIATURE, "H3_QUANT": "fp32"}
    variables = defaults | {"CUDA_VISIBLE_DEVICES": ""} | variables
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("H3_")}
    return inherited | {name: str(value) for name, value in variables.items()}


def load_reference_pipeline(directory=None):
    """Load diffusers' pipeline on the CPU in float32. Each call returns a new instance, which a test may modify."""
    from diffusers import ModularPipeline

    directory = str(directory or get_miniature_directory())
    pipeline = ModularPipeline.from_pretrained(directory)
    pipeline.load_components(pretrained_model_name_or_path=directory, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
