import pytest
import torch

from benchmarks.synthetic_weights import write_random_checkpoint
from h3_engine.weights.configs import create_empty_reference_model
from tests.support.checkpoints import get_miniature_directory
from tests.support.offload_checks import RandomInitChecks
from tests.support.stores import load_released_tensors


class TestRandomInitOnCpu(RandomInitChecks):
    device = torch.device("cpu")


@pytest.mark.slow
def test_random_checkpoint_gives_unsaturated_output(reference_pipeline):
    generator = torch.Generator().manual_seed(0)
    options = {"height": 32, "width": 32, "num_frames": 124, "num_inference_steps": 3}
    state = reference_pipeline(prompt="A <d>café</d>", generator=generator, output_type="pt", **options)
    video, audio = state.get("videos"), state.get("audio")
    assert video.std() > 0.1
    assert ((video == 0) | (video == 1)).float().mean() < 0.02
    assert audio.std() > 0.02
    assert (audio.abs() == 1).float().mean() < 0.001
    assert 0.5 < state.get("prompt_embeds").std() < 4


@pytest.mark.slow
def test_every_parameter_depends_on_seed(tmp_path, checkpoint):
    directories = [get_miniature_directory(), *(write_random_checkpoint(tmp_path / str(seed), seed) for seed in (0, 1))]
    for component, config in checkpoint.configs.items():
        tensors, same_seed, other_seed = (load_released_tensors(directory, component) for directory in directories)
        model = create_empty_reference_model(component, config)
        assert all(not tensors[name].equal(other_seed[name]) for name, _ in model.named_parameters())
        assert all(tensors[name].equal(buffer) for name, buffer in model.named_buffers() if name in tensors)
        assert all(tensors[name].equal(same_seed[name]) for name in tensors)


def test_transformers_get_different_weights():
    first, second = (load_released_tensors(get_miniature_directory(), x) for x in ("transformer", "transformer_ref"))
    assert not any(first[name].equal(second[name]) for name in first)
