from pathlib import Path

import numpy as np
import pytest

from h3_engine.errors import InputError
from h3_engine.schema.constraints import validate_request
from h3_engine.schema.request import Keyframe, Lora, PromptChange, Reference, Request, StreamRequest


def test_values_are_normalized():
    request = validate_request(Request("A fox.", references=["a.png"], seed=7.0, steps=np.int64(2), duration=3))
    assert request.references == (Reference(Path("a.png")),)
    assert [type(value) for value in (request.seed, request.steps, request.duration)] == [int, int, float]
    assert validate_request(request) == request


def test_lora_source_keeps_its_type():
    loras = (Lora("owner/repo", from_visitor=True), Lora(Path("owner/repo")))
    assert validate_request(Request("A fox.", loras=loras)).loras == loras


def test_prompt_changes_are_sorted():
    changes = (PromptChange(4, "Dusk."), PromptChange(2, "Noon."))
    assert validate_request(StreamRequest("Dawn.", prompt_changes=changes)).prompt_changes == changes[::-1]


@pytest.mark.parametrize(
    ("fields", "code", "param", "message"),
    [
        ({"duration": 400}, "invalid_value", "duration", "duration is 400; give a number of seconds from 2 to 300."),
        ({"ref_size": "max"}, "invalid_value", "ref_size", "ref_size is 'max'; choose match or full."),
        (
            {"keyframes": [Keyframe(1, "a.png"), Keyframe(-1, "b.png")]},
            "invalid_value",
            "keyframes",
            "The time of keyframe 2 is -1; give a number of seconds from 0 to 300.",
        ),
        (
            {"loras": [Lora("a/b", 21)]},
            "invalid_value",
            "loras",
            "A LoRA's scale is 21; give a number from -20 to 20.",
        ),
        ({"strength": 0.5}, "missing_field", "source", "strength needs a video to change; give one as source."),
    ],
)
def test_error_has_code_and_param(fields, code, param, message):
    request = Request("A fox.", **fields)  # the constructor does not validate
    with pytest.raises(InputError) as raised:
        validate_request(request)
    assert (str(raised.value), raised.value.code, raised.value.param) == (message, code, param)
