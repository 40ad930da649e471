"""The random miniature with random add-ons."""

import pytest

from tests.support.cache import build_once


@pytest.fixture(scope="module")
def addon_model(checkpoint):
    import h3_core
    from tests.support.addons import write_addon_file
    from tests.support.checkpoints import make_settings

    names = "light_decoder", "tiny_decoder", "upscaler"
    directory = build_once("addons", lambda path: [write_addon_file(path, name, checkpoint.configs) for name in names])
    files = {f"{name}_file": directory / f"{name}.safetensors" for name in names}
    return h3_core.load(make_settings(**files), compiled=False)
