"""Input files of every kind, and a planner that resolves their bare names."""

from dataclasses import replace

import pytest

from tests.support.cache import build_once


def write_planning_inputs(directory, checkpoint):
    import numpy as np
    from PIL import Image
    from safetensors.numpy import save_file

    from h3_engine.planning.latents_file import get_latents_metadata
    from tests.support.media_files import FAST_WAV_CODEC, write_audio, write_image, write_video

    sizes = {"image": (128, 64), "wide": (1920, 1080), "tall": (600, 800), "small": (200, 100), "icon": (20, 20)}
    for name, size in (sizes | {"strip": (1000, 100)}).items():
        write_image(directory / f"{name}.png", *size)
    write_image(directory / "animated.gif", save_all=True, append_images=[Image.new("RGB", (128, 64))])
    for name, size, color in (
        ("white", (128, 64), "white"),
        ("black", (128, 64), "black"),
        ("square", (64, 64), "white"),
    ):
        Image.new("RGB", size, color).save(directory / f"{name}.png")

    write_video(directory / "clip.mp4", seconds=2, clicks_at=[1])
    write_video(directory / "long.mkv", seconds=9, fps=30, clicks_at=[4])
    write_video(directory / "late_audio.mp4", seconds=6, clicks_at=[5], audio_delay=4)
    write_video(directory / "silent.mp4", seconds=1.5)
    write_video(directory / "short.mp4", seconds=0.5)
    write_video(directory / "16s.mp4", seconds=16)
    write_video(directory / "400s.mp4", fps=1, times=[0, 200, 400])
    write_audio(directory / "voice.wav", seconds=2, layout="mono")
    write_audio(directory / "song.wav", seconds=3, codec=FAST_WAV_CODEC)
    write_audio(directory / "short.wav", seconds=0.1, at=[0.05])

    video, audio = np.zeros((1, 24, 17, 2, 4), np.float32), np.zeros((2, 32, 93), np.float32)
    metadata = get_latents_metadata(checkpoint)
    for name, video_latents, audio_latents, file_metadata in (
        ("valid", video, audio, metadata),
        ("untagged", video, audio, {}),
        ("newer", video, audio, metadata | {"version": "2"}),
        ("mismatched", video, audio[..., :50].copy(), metadata),
        ("float16", video.astype(np.float16), audio, metadata),
        ("nan", video + np.nan, audio, metadata),
    ):
        save_file({"video": video_latents, "audio": audio_latents}, directory / f"{name}.latents", file_metadata)
    (directory / "truncated.latents").write_bytes((directory / "valid.latents").read_bytes()[:-9])


@pytest.fixture(scope="module")
def planning_inputs(checkpoint):
    """The directory of input files. Fails at teardown if one was modified."""
    directory = build_once("planning-inputs", lambda path: write_planning_inputs(path, checkpoint))
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    yield directory
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents, "an input file was modified"


@pytest.fixture
def plan_clip(checkpoint, planning_inputs, monkeypatch):
    """`make_plan` of Request(prompt, **fields), for a checkpoint of the given `kind`, inside `planning_inputs`."""
    from h3_engine.planning import make_plan
    from h3_engine.sampling.params import SamplingParams
    from h3_engine.schema.request import Request

    monkeypatch.chdir(planning_inputs)

    def plan_clip(prompt="A fox.", kind="miniature", **fields):
        sampling = SamplingParams("quality", 2, 12.0, 3.0, False)
        return make_plan(Request(prompt, **fields), replace(checkpoint, kind=kind), sampling)

    return plan_clip
