"""The light decoder's stack, which only packages at the released sizes contain."""

import pytest
import torch

import h3_aoti
from h3_engine.compilation.example_inputs import copy_with_random_weights
from h3_engine.compilation.stack_specs import LIGHT_DECODER_STACK, make_stack_specs
from h3_engine.model.addons import create_empty_addon
from h3_engine.model.registry import create_empty_component
from h3_engine.settings import Precision

CPU = torch.device("cpu")


def test_stack_has_the_blocks_of_both_addons(released_size_stacks):
    assert (released_size_stacks[-1].name, len(released_size_stacks[-1].blocks)) == (LIGHT_DECODER_STACK, 24 + 8)


@pytest.mark.slow
@torch.no_grad()
def test_export_accepts_other_shapes(checkpoint):
    configs, precision = checkpoint.configs, Precision.FP32
    components = {name: create_empty_component(name, config, precision) for name, config in configs.items()}
    components |= {name: create_empty_addon(name, configs, precision) for name in ("light_decoder", "pixel_head")}
    spec = make_stack_specs(components, precision, on_gpu=False)[-1]
    block = copy_with_random_weights(spec.blocks[0], CPU)
    exported = h3_aoti._export_stack(h3_aoti.Stack(**vars(spec) | {"blocks": [block]}), CPU)
    inputs = spec.inputs(7, 1, CPU)
    torch.testing.assert_close(exported.module()(*inputs), block(*inputs))
