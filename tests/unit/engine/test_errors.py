import copy
import pickle

import pytest

from h3_engine.errors import InputError


@pytest.mark.parametrize("duplicate", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_code_and_param_survive_copying(duplicate):
    error = duplicate(InputError("steps is 0.", code="invalid_value", param="steps"))
    assert (type(error), str(error), error.code, error.param) == (InputError, "steps is 0.", "invalid_value", "steps")
