from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from h3_engine.errors import InputError
from h3_engine.planning.latents_file import METADATA, read_latents, save_latents
from h3_engine.schema.events import Latents

LATENTS = Latents(np.zeros((1, 24, 17, 2, 4), np.float32), np.zeros((2, 32, 93), np.float32))


def write_latents(path, checkpoint):
    save_latents(path, [LATENTS], checkpoint)
    return path


def test_latents_of_same_vae_are_extended(plan_clip, checkpoint, tmp_path):
    assert plan_clip(extend=write_latents(tmp_path / "latents", checkpoint)).output.num_frames > 56


def test_latents_of_other_vae_are_rejected(plan_clip, checkpoint, tmp_path):
    configs = {**checkpoint.configs, "vae": checkpoint.configs["vae"] | {"latents_std": [2.0] * 24}}
    path = write_latents(tmp_path / "latents", replace(checkpoint, configs=configs))
    with pytest.raises(InputError, match="another model's autoencoders"):
        plan_clip(extend=path)


def test_latents_without_vae_digest_need_released_checkpoint(plan_clip, checkpoint, tmp_path):
    save_file(vars(LATENTS), path := tmp_path / "latents", METADATA)
    assert np.array_equal(read_latents(path, replace(checkpoint, kind="released")).video, LATENTS.video)
    with pytest.raises(InputError, match="another model's autoencoders"):
        plan_clip(extend=path)
