from dataclasses import replace

import pytest

from h3_engine.errors import InputError
from h3_engine.planning import presets
from h3_engine.schema.request import Request
from h3_engine.settings import read_settings


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[mine.fl2va", "not valid TOML"),
        ("[mine]\nsteps = 4", "key 'steps' of mine is unknown; use fl2va, ref2va"),
        ("mine = 4", "write a table"),
        ("[mine.fl2va]\nstep = 4", r"key 'step' of mine\.fl2va is unknown"),
        ("[mine.fl2va]\nvideo_shift = 4", r"mine\.fl2va\.steps is missing"),
        ("[mine.fl2va]\nsteps = 4\nvideo_shift = nan", "video_shift is nan"),
        ("[mine.fl2va]\nsteps = 4\nsampler = 'heun'", "choose euler or renoise"),
        ("[mine.fl2va]\nsteps = 4\nalpha = 8", "but no lora"),
        ("[mine.fl2va]\nsteps = 4\nlora = 3", "lora is 3"),
        ("[mine.fl2va]\nsigmas = [1, 0.5, 0.7]", "decreasing noise levels"),
        ("[mine.fl2va]\nsigmas = []", "decreasing noise levels"),
        ("[mine.fl2va]\nsigmas = [1, 0.5, 0]", "is 0"),
        ("[mine.fl2va]\nsigmas = [1, 0.5]\nsteps = 3", "sigmas has 2 levels"),
        ("[mine.fl2va]\nsteps = 4\ncomputed_steps = [0, 4]", "indices from 0 to 3"),
        ("[mine.fl2va]\nsteps = 4\nrevision = 'main'", "not a Hub id"),
        ("[mine.fl2va]\nsteps = 4\nlora = 'a/b'\nsha256 = 'abc'", "64 hexadecimal digits"),
        ("['<b>'.fl2va]\nsteps = 4", "name is"),
    ],
)
def test_error_names_file_and_cause(checkpoint, settings, tmp_path, text, reason):
    (path := tmp_path / "presets.toml").write_text(f"version = 1\n{text}")
    with pytest.raises(InputError, match=rf"^presets\.toml.*{reason}"):
        presets.get_preset_names(checkpoint, replace(settings, presets=path))


def resolve_with_turbo_override(checkpoint, path, version):
    path.write_text(f"version = {version}\n[turbo.fl2va]\nsteps = 5")
    settings = read_settings({"H3_PRESETS": str(path)})
    return presets.resolve_sampling(Request("A red ball."), replace(checkpoint, kind="released"), settings)


def test_file_overrides_built_in_preset(checkpoint, tmp_path):
    assert resolve_with_turbo_override(checkpoint, tmp_path / "presets.toml", version=1).steps == 5


def test_newer_version_is_rejected(checkpoint, tmp_path):
    with pytest.raises(InputError, match="version is 2"):
        resolve_with_turbo_override(checkpoint, tmp_path / "presets.toml", version=2)


def test_bom_and_crlf_are_accepted(settings, tmp_path):
    (path := tmp_path / "presets.toml").write_text(
        "version = 1\n[mine.fl2va]\nsteps = 3\n", "utf-8-sig", newline="\r\n"
    )
    assert presets.load_presets(replace(settings, presets=path))["mine"]["transformer"].steps == 3
