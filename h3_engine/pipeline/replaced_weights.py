"""Runs a transformer with an adapter's replacement tensors. A compiled block binds its weights at every call."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from h3_engine.lora.targets import get_adaln_index, parse_block_layer
from h3_engine.lora.types import ActiveLora
from h3_engine.model.adaln_table import AdaLNReplacement
from h3_engine.model.block import DIFFUSERS_LINEARS
from h3_engine.model.transformer import Transformer
from h3_engine.weights.adaln_tables import load_table

ReplacedParameters = dict[str, dict[str, nn.Parameter]]  # by module name, then by parameter name within the module


def pack_adaln_replacement(transformer: Transformer, lora: ActiveLora, file_bytes: Tensor) -> AdaLNReplacement | None:
    tensors: dict[str, dict[int, Tensor]] = {"weight": {}, "bias": {}}
    for layer, parameter, tensor_info in lora.adapter.replacements:
        if (layer_index := get_adaln_index(layer)) is not None:
            tensors[parameter][layer_index] = tensor_info.read_tensor(file_bytes)
    if not tensors["weight"]:
        return None
    assert lora.adaln_table is not None
    return transformer.make_adaln_replacement(load_table(lora.adaln_table), tensors["weight"], tensors["bias"])


def pack_replaced_parameters(transformer: Transformer, lora: ActiveLora, file_bytes: Tensor) -> ReplacedParameters:
    """Convert the replacements outside AdaLN to the transformer's precision. No result is a view of `file_bytes`."""
    packed: ReplacedParameters = {}

    def add_parameter(module_name: str, name: str, tensor: Tensor) -> None:
        dtype = transformer.get_parameter(f"{module_name}.{name}").dtype
        packed.setdefault(module_name, {})[name] = nn.Parameter(tensor.to(dtype, copy=True), requires_grad=False)

    block_weights: dict[int, dict[str, Tensor]] = {}
    for layer, parameter, tensor_info in lora.adapter.replacements:
        if get_adaln_index(layer) is not None:
            continue
        if block_layer := parse_block_layer(layer):
            block_weights.setdefault(block_layer[0], {})[block_layer[1]] = tensor_info.read_tensor(file_bytes)
        else:
            add_parameter(layer, parameter, tensor_info.read_tensor(file_bytes))
    for block_index, weights in block_weights.items():
        for fused_name, names in DIFFUSERS_LINEARS.items():
            if names[0] in weights:
                linear = getattr(transformer.get_block(block_index), fused_name)
                for name, tensor in linear.pack_weight(torch.cat([weights[name] for name in names])).items():
                    add_parameter(f"blocks.{block_index}", f"{fused_name}.{name}", tensor)
    return packed


@contextmanager
def swap_parameters(module: nn.Module, parameters: Mapping[str, nn.Parameter]) -> Iterator[None]:
    """Give `module` these `parameters` until the context exits. Offloading must not move the module meanwhile."""

    def assign_parameters(values: Mapping[str, nn.Parameter]) -> None:
        for name, value in values.items():
            owner, _, key = name.rpartition(".")
            setattr(module.get_submodule(owner), key, value)

    originals = {name: module.get_parameter(name) for name in parameters}
    assign_parameters(parameters)
    try:
        yield
    finally:
        assign_parameters(originals)


@contextmanager
def replace_parameters(module: nn.Module, parameters: Mapping[str, nn.Parameter]) -> Iterator[None]:
    """Swap `parameters` in during each call of `module` only, since offloading assigns its own between calls."""
    with (
        ExitStack() as call,  # also closed here, since a call that raises skips its forward hook
        module.register_forward_pre_hook(lambda *_: call.enter_context(swap_parameters(module, parameters))),
        module.register_forward_hook(lambda *_: call.close()),
    ):
        yield
