import pytest
import torch

from h3_engine.errors import GenerationError
from h3_miniature.optimization import Muon, fit_model
from tests.support.miniature import check_resumed_stage, make_linear_model


def test_resumed_stage_gives_the_same_weights(tmp_path, monkeypatch):
    check_resumed_stage(torch.device("cpu"), tmp_path, monkeypatch)


def test_diverged_stage_saves_nothing(tmp_path):
    model, layer = make_linear_model("cpu")
    with pytest.raises(GenerationError, match="not finite"):
        fit_model(model, lambda: {"loss": layer(torch.ones(4)).sum() / 0}, 2, 0.1, tmp_path / "state.pt")
    assert not any(tmp_path.iterdir())


def test_muon_matches_torch():
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in ((16, 32), (48, 16), (16, 32))]
    weights, reference_weights = ([torch.nn.Parameter(x.clone()) for x in initial_weights] for _ in range(2))
    muon = Muon(weights)
    reference = torch.optim.Muon(
        reference_weights, 0.1, weight_decay=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        for weight, reference_weight in zip(weights, reference_weights, strict=True):
            weight.grad = torch.randn_like(weight)
            reference_weight.grad = weight.grad.clone()
        muon.step(torch.tensor(0.1))
        reference.step()
    for actual, expected, initial in zip(weights, reference_weights, initial_weights, strict=True):
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()  # torch computes in bfloat16
