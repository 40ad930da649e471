import pytest

from h3_engine.errors import InputError
from h3_engine.schema.stream_config import STREAM_KEY, StreamConfig, read_stream_config, serialize_stream_config


def test_header_round_trip():
    config = StreamConfig(chunk=10, sampler="euler", steps=30, noisy_context=True)
    assert read_stream_config(serialize_stream_config(config), "a") == config


def test_missing_header_entry_is_none():
    assert read_stream_config({}, "a") is None


@pytest.mark.parametrize("text", ["", "[1]", "{}", '{"version": 1, "chunk": 0}', '{"version": 1, "color": 1}'])
def test_corrupt_header_is_rejected(text):
    with pytest.raises(InputError, match="damaged stream settings"):
        read_stream_config({STREAM_KEY: text}, "a")


def test_newer_header_version_is_rejected():
    with pytest.raises(InputError, match="version 2, newer"):
        read_stream_config({STREAM_KEY: '{"version": 2, "color": 1}'}, "a")
