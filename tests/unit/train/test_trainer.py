import pytest

from h3_train.config import OBJECTIVES
from h3_train.trainer import Trainer
from tests.support.training import CPU, check_bf16_gradients, make_base, make_config


def test_each_epoch_is_a_different_permutation():
    trainer, indices = Trainer(make_base(), make_config(batch=3)), []
    for trainer.step in range(14):
        indices += trainer.get_batch_indices(7)
    epochs = [tuple(indices[start : start + 7]) for start in range(0, 42, 7)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert len(set(epochs)) == 6


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_bf16_gradients_match_fp32(objective):
    check_bf16_gradients(objective, CPU)
