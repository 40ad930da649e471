from dataclasses import dataclass, field

import pytest

from h3_engine.errors import InputError
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.schema.validators import schema_config, validate_value


@schema_config
@dataclass(frozen=True)
class Config:
    sampling: StreamConfig = field(default_factory=StreamConfig)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"sampling": {"chunk": 0}}, "sampling.chunk is 0; give a whole number from 1 to 35."),
        ({"sampling": {"noisy_context": 1}}, "sampling.noisy_context is 1; give true or false."),
        ({"sampling": {"chunks": 1}}, "The key 'chunks' of sampling is unknown; use chunk, window, steps, "),
        ({"sample": {}}, "The key 'sample' is unknown; use sampling."),
    ],
)
def test_error_names_nested_field(value, message):
    with pytest.raises(InputError) as raised:
        validate_value(Config, value)
    assert str(raised.value).startswith(message)
