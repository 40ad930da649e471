"""Input files and a small request for the tests of keyframes, edits, extensions and long videos."""

from types import SimpleNamespace

import numpy as np
from PIL import Image

from h3_engine.schema.request import Request
from tests.support.cache import build_once
from tests.support.generation import collect_outputs
from tests.support.media_files import FAST_WAV_CODEC, write_audio, write_image, write_video

BASE_REQUEST = Request("A red ball bounces.", canvas="64x32", duration=2, steps=1, seed=7)
_FILE_NAMES = {
    "image": "image.png",
    "song": "song.wav",
    "clip": "clip.mp4",
    "silent": "silent.mp4",
    "mask": "mask.png",
    "generated": "generated.mp4",
    "latents": "generated.latents",
}


def get_feature_files(model):
    """Return the paths of the shared input files, as attributes. They must not be modified."""

    def write_files(directory):
        write_image(directory / "image.png")
        write_audio(directory / "song.wav", 6, at=(0.5, 1.75, 3.0, 4.5), codec=FAST_WAV_CODEC)
        write_video(directory / "clip.mp4", 50 / 24, clicks_at=(0.25, 1.0, 1.8))
        write_video(directory / "silent.mp4", 1.25, fps=30)
        mask = np.zeros((64, 128), np.uint8)
        mask[5:9, 100:104] = 255  # within the top right token
        Image.fromarray(mask).save(directory / "mask.png")
        model.generate(BASE_REQUEST, directory / "generated.mp4", directory / "generated.latents")

    directory = build_once("feature-files", write_files)
    return SimpleNamespace(**{key: directory / name for key, name in _FILE_NAMES.items()})


def record_forward_calls(model, plan):
    """Run `plan`. Return the transformer's arguments at each step, and the run's outputs."""
    calls, transformer = [], model.engine.weights.components[plan.transformer]
    with transformer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        outputs = collect_outputs(model.run(plan))
    return calls, outputs
