"""Seeded random weights, scaled to keep activations of order one. For timing, tests and training from scratch."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from h3_engine.model.linear import FusedLinear
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.weights.configs import create_empty_reference_model
from h3_engine.weights.conversion.rules import BASIS_KEY, ConversionRule, get_conversion_rules

# (pattern of the released tensor name, mean, std); the first match applies.
_DISTRIBUTIONS = (
    (r"bias$", 0.0, 0.05),
    (r"conv_post\.weight_g$", 0.3, 0.01),  # the waveform is clamped at 1
    (r"(convs2\.\d+|block\.3)\.weight_g$", 0.3, 0.03),  # residual branches
    (r"weight_g$", 0.9, 0.05),
    (r"act\.(alpha|beta)$", 0.0, 0.1),  # stored as logarithms
    (r"alpha$", 1.0, 0.1),
    (r"scale[12]$", 0.3, 0.05),
    (r"embed_tokens|pos_embed|register_tokens", 0.0, 1.0),
)
# Other matrices get std = gain / sqrt(fan_in), with a gain of 1 unless it is listed here.
_GAINS = (
    (r"o_proj|down_proj", 0.25),  # the text encoder sums a hundred ungated residual branches
    (r"adaln_proj|norm_out\.linear", 0.7),
    (r"decoder\.proj_out", 0.7),  # keeps pixels within their range
)
_CHUNK_ELEMENTS = 2**25  # packing makes several float32 copies, so a weight is generated in chunks of rows
_MAX_STD_MULTIPLE = 5.0


def get_mean_and_std(name: str, shape: Sequence[int]) -> tuple[float, float]:
    """Return the normal distribution for the released tensor `name`."""
    for pattern, mean, std in _DISTRIBUTIONS:
        if re.search(pattern, name):
            return mean, std
    if len(shape) == 1:  # a normalization layer's weight
        return 1.0, 0.1
    gain = next((gain for pattern, gain in _GAINS if re.search(pattern, name)), 1.0)
    return 0.0, gain / math.sqrt(math.prod(shape[1:]))


def create_generator(seed: int, name: str, device: torch.device | str = "cpu") -> torch.Generator:
    """Return an independent generator for each (seed, name), so that any one tensor can be regenerated alone."""
    return torch.Generator(device).manual_seed(int(compute_digest([seed, name]), 16))


def sample_parameter(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    """Return random values for the released tensor `name`, with the shape and dtype of `like`."""
    values = torch.empty(like.shape, dtype=like.dtype, device=generator.device)
    return values.normal_(*get_mean_and_std(name, like.shape), generator=generator)


def create_random_reference_model(component: str, config: Mapping[str, Any], seed: int) -> Any:
    """Return the diffusers or transformers model with random parameters. Buffers (the audio filters) are unchanged."""
    with torch.random.fork_rng(devices=[]):  # the constructors consume the global generator
        model = create_empty_reference_model(component, config)
    generator = create_generator(seed, component)
    parameters = {name: sample_parameter(name, parameter, generator) for name, parameter in model.named_parameters()}
    model.load_state_dict(model.state_dict() | parameters, assign=True)
    return model


class RandomInitializer:
    """Fills any subset of an engine component's parameters in place, on the device where they are used.

    The values are deterministic per device type, and every precision quantizes the same underlying block weights.
    """

    def __init__(self, name: str, module: nn.Module, seed: int) -> None:
        self._name, self._module, self._seed = name, module, seed
        self._basis: Tensor | None = None

    @cached_property
    def _rules(self) -> dict[str, ConversionRule]:
        return {name: rule for rule in get_conversion_rules(self._module) for name in rule.output_names}

    def __call__(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            rule = self._rules[name]
            if name == BASIS_KEY or name != rule.output_names[0]:  # quantization scales are generated with the weight
                continue
            generator = create_generator(self._seed, f"{self._name}.{name}", tensor.device)
            layer = self._module.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, FusedLinear) and not name.endswith(".bias"):
                _, std = get_mean_and_std(rule.source_names[0], (layer.out_features, layer.in_features))
                parameters = {output.rpartition(".")[2]: tensors[output] for output in rule.output_names}
                _fill_linear(layer, parameters, std, generator)
            else:
                # The basis is orthonormal, so a folded weight has the std of the unfolded one.
                shape = (len(tensor), tensors[BASIS_KEY].shape[1]) if rule.dependencies else tensor.shape
                tensor.normal_(*get_mean_and_std(rule.source_names[0], shape), generator=generator)
        if BASIS_KEY in tensors:
            if self._basis is None:
                rule = self._rules[BASIS_KEY]
                (self._basis,) = rule.convert(*(tensors[name].cpu() for name in rule.source_names))
            tensors[BASIS_KEY].copy_(self._basis)


def _fill_linear(layer: FusedLinear, parameters: Mapping[str, Tensor], std: float, generator: torch.Generator) -> None:
    chunk_rows = max(2, _CHUNK_ELEMENTS // layer.in_features // 2 * 2)  # even: a SwiGLU weight is packed as two halves
    max_value = _MAX_STD_MULTIPLE * std
    for start in range(0, layer.out_features, chunk_rows):
        row_count = min(chunk_rows, layer.out_features - start)
        chunk = torch.empty(row_count, layer.in_features, device=generator.device).normal_(0, std, generator=generator)
        # Give every chunk the same maximum, so that all chunks compute the same per-tensor scale for nvfp4.
        chunk.clamp_(-max_value, max_value)[0, :1].fill_(max_value)
        for key, values in layer.pack_weight(chunk).items():
            destination = parameters[key]
            if key != "tensor_scale":
                destination = destination.view(layer.out_features, -1)[start : start + row_count]
            destination.copy_(values.reshape(destination.shape))
