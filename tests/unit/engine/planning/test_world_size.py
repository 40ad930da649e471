import pytest

from h3_engine.distributed.env import get_world_size
from h3_engine.errors import InputError
from h3_engine.planning.clip import check_world_size


def test_more_ranks_than_heads_are_rejected(checkpoint, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert get_world_size() == 3
    with pytest.raises(InputError, match="at most 2 ranks"):
        check_world_size(checkpoint, "transformer")
