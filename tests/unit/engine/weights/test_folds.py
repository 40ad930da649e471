import pytest
import torch

from h3_engine.errors import InputError
from h3_engine.weights.conversion.rules import TIME_EMBEDDER_LINEARS
from h3_engine.weights.folds import FoldRequest
from tests.support.stores import open_and_convert, sample_fold_request

INFINITE_DELTAS = {TIME_EMBEDDER_LINEARS[0]: (torch.full((1, 32), torch.inf), torch.ones(64, 1))}


@pytest.mark.parametrize(
    ("fold_request", "message"),
    [
        (sample_fold_request(0, "vae"), "no transformer called vae"),
        (sample_fold_request(0, sizes=(32, 48, 32)), "another model"),
        (FoldRequest("transformer", {"proj_in": (torch.ones(1, 1), torch.ones(1, 1))}), "nothing else"),
        (FoldRequest("transformer", INFINITE_DELTAS), "not finite"),
    ],
)
def test_invalid_fold_request_is_rejected(settings, fold_request, message):
    with pytest.raises(InputError, match=message):
        open_and_convert(settings, folds=[fold_request])
