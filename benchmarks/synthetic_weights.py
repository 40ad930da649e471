"""Random components and checkpoints, for benchmarks and tests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn

from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.model.registry import create_empty_component
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_test_configs, get_weights_stem, merge_configs, write_metadata_files
from h3_engine.weights.conversion.rules import get_conversion_rules
from h3_engine.weights.miniature import write_pipeline_index
from h3_engine.weights.random_init import RandomInitializer, create_random_reference_model

SHARD_BYTES = 1_000_000


@torch.inference_mode(False)
def random_part(
    name: str,
    config: Mapping[str, Any],
    precision: Precision,
    device: torch.device | str,
    seed: int = 0,
    backend: KernelBackend = REFERENCE_BACKEND,
) -> nn.Module:
    """Return a component that is resident on `device`. Seed 0 gives the weights of H3_MODEL_REPO=random."""
    return fill_with_random_weights(name, create_empty_component(name, config, precision, backend), device, seed)


@torch.inference_mode(False)
def fill_with_random_weights(name: str, module: nn.Module, device: torch.device | str, seed: int = 0) -> nn.Module:
    """Make the empty component or add-on `module` resident on `device`, and return it."""
    tensors = {key: torch.empty(x.shape, dtype=x.dtype, device=device) for key, x in module.named_parameters()}
    RandomInitializer(name, module, seed)(tensors)
    module.load_state_dict(module.state_dict() | tensors, assign=True)  # keeps buffers, such as the audio filters
    return nn.Module.to(module, device)


def convert_in_memory(module: nn.Module, released_tensors: Mapping[str, Tensor]) -> nn.Module:
    """Fill the empty component `module` from a released state dict, and return it."""
    outputs: dict[str, Tensor] = {}
    for rule in get_conversion_rules(module):
        sources = (released_tensors[name] for name in rule.source_names)
        converted = rule.convert(*sources, *(outputs[name] for name in rule.dependencies))
        outputs.update(zip(rule.output_names, converted, strict=True))
    module.load_state_dict(outputs, assign=True)
    return module


def write_random_checkpoint(directory: Path, seed: int, overrides: Mapping[str, Any] | None = None) -> Path:
    """Write a checkpoint in the released layout, and return `directory`.

    `overrides` changes `get_test_configs()`, as in {"transformer": {"num_layers": 2}}. None omits a component.
    """
    configs = merge_configs(get_test_configs(), overrides or {})
    configs = {component: config for component, config in configs.items() if config is not None}
    write_metadata_files(directory, configs)
    for component, config in configs.items():
        save_torch_state_dict(
            create_random_reference_model(component, config, seed).state_dict(),
            directory / component,
            filename_pattern=get_weights_stem(component) + "{suffix}.safetensors",
            max_shard_size="5GB" if component == "audio_vae" else SHARD_BYTES,  # only it is released as one file
        )
    write_pipeline_index(directory, str(directory.resolve()), configs)
    return directory
