import pytest
import torch

from h3_engine.compilation.example_inputs import BlockSizes, copy_with_random_weights, make_block_inputs
from h3_engine.model.block import Block
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_test_configs

CPU = torch.device("cpu")


@pytest.mark.slow
@pytest.mark.parametrize("precision", [Precision.BF16, Precision.FP8, Precision.NVFP4])
@torch.no_grad()
def test_block_exports_with_dynamic_length(precision):
    """The compiled-package tests build int8 and fp32."""
    config = get_test_configs()["transformer"]
    block = copy_with_random_weights(Block(config, precision), CPU)
    sizes = BlockSizes.from_block(block, 3 * config["rope_freq_dim"])
    per_token, per_rank = {0: torch.export.Dim("tokens", max=2**18)}, {0: torch.export.Dim("rank", min=16, max=1024)}
    shapes = (per_token, {}, per_token, per_token, per_token, per_rank, per_rank, {}, (), {})
    exported = torch.export.export(block, make_block_inputs(sizes, 301, 3, CPU), dynamic_shapes=shapes, strict=True)
    exported_block = exported.module()
    for variant in (0, 2):
        inputs = make_block_inputs(sizes, 150, variant, CPU)
        assert torch.equal(exported_block(*inputs), block(*inputs))
