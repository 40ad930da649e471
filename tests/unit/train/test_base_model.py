import torch

from benchmarks.training import PeakMemoryTracker
from h3_engine.model.registry import create_empty_component
from h3_engine.settings import Precision
from h3_engine.weights.folds import resize_fold
from h3_train.base_model import build_frozen_base
from h3_train.types import ClipShape
from tests.support.measures import compute_relative_error
from tests.support.training import (
    CPU,
    compute_flow_loss,
    flatten_gradients,
    get_inference_transformer,
    make_base,
    make_example,
    make_generator,
    make_random_lora,
)


def test_recomputation_uses_the_forwards_lora():
    base, loras = make_base(), [make_random_lora(1), make_random_lora(2)]
    references = [make_random_lora(1), make_random_lora(2)]
    for seed, reference in enumerate(references):
        compute_flow_loss(get_inference_transformer(), reference, make_example(seed)).backward()

    losses = [compute_flow_loss(base, lora, make_example(seed)) for seed, lora in enumerate(loras)]
    with torch.no_grad():
        compute_flow_loss(base, make_random_lora(3), make_example(2))
    losses[0].backward()
    assert all(parameter.grad is None for parameter in (*loras[1].parameters(), *base.parameters()))
    losses[1].backward()
    for lora, reference in zip(loras, references, strict=True):
        assert all(parameter.grad.any() for parameter in lora.parameters())
        assert compute_relative_error(flatten_gradients(lora), flatten_gradients(reference)) < 1e-5


def test_activation_checkpointing_lowers_peak_memory():
    def measure_peak_bytes(transformer):
        with PeakMemoryTracker() as tracker:
            compute_flow_loss(transformer, make_random_lora(1), make_example(0, ClipShape(22, 256, 256))).backward()
        return tracker.peak_bytes

    assert measure_peak_bytes(make_base()) < 0.6 * measure_peak_bytes(get_inference_transformer())


def test_fold_rank_of_a_merged_store_is_preserved():
    merged = create_empty_component("transformer", get_inference_transformer().config, Precision.FP32)
    resize_fold(merged.fold, 20)
    weights = {name: torch.rand(x.shape, generator=make_generator(0)) for name, x in merged.state_dict().items()}
    merged.load_state_dict(weights, assign=True)
    assert build_frozen_base(merged, CPU).fold.basis.equal(weights["fold.basis"])
