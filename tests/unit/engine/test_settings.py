from pathlib import Path

import pytest

from h3_engine.errors import InputError
from h3_engine.settings import Precision, Settings, read_settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("H3_QUANT", "int4"),
        ("H3_KEEP_MB", "1.5"),
        ("H3_TERMS_URL", "terms"),
        ("H3_PRESETS", "/no/such/presets.toml"),
        ("H3_PRESETS", "~no-such-user/presets.toml"),
        ("H3_CACHE", "~no-such-user/cache"),
        ("H3_MODEL_REPO", "~no-such-user/model"),
        ("H3_AOTI_REPO", "~no-such-user/packages"),
    ],
)
def test_invalid_value_names_variable(name, value):
    with pytest.raises(InputError, match=f"^{name} is '{value}'") as raised:
        read_settings({name: value})
    assert raised.value.param == name


def test_values_are_stripped_and_converted():
    settings = read_settings({"H3_QUANT": " BF16 ", "H3_KEEP_MB": "7", "H3_DEBUG": "1", "H3_CACHE": "~/h3"})
    assert settings.quant is Precision.BF16
    assert (settings.keep_mb, settings.debug, settings.cache) == (7, True, Path.home() / "h3")


def test_blank_variable_has_default():
    assert read_settings({"H3_QUEUE_SIZE": " ", "H3_TERMS_URL": ""}) == read_settings({})


def test_safety_defaults_to_on_only_on_space():
    assert read_settings({"SPACE_ID": "owner/studio"}).safety
    assert not read_settings({}).safety


def test_constructor_converts_precision_string():
    assert Settings("miniature", "int8", "cpu", Path()).quant is Precision.INT8


def test_repr_omits_rewrite_token():
    assert "secret" not in repr(read_settings({"H3_REWRITE_TOKEN": "secret"}))
