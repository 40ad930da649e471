from unittest import mock

import torch

import h3_core
from benchmarks import accuracy
from h3_engine.kernels.reference import linear
from h3_engine.settings import Precision
from tests.support.checkpoints import make_settings


@torch.no_grad()
def test_int8_override_of_unquantized_model_passes_int8_lora():
    """The Triton kernels do not compile with another dtype, whereas the reference casts it."""
    model = h3_core.load(make_settings(quant="fp32"), compiled=False)
    stack = model.stacks[0]
    with (
        mock.patch.object(linear, "int8_gemm", wraps=linear.int8_gemm) as int8_gemm,
        accuracy._override_precision(model, "transformer", Precision.INT8),
    ):
        stack.blocks[0](*stack.inputs(8, 1, torch.device("cpu")))
    assert [call.args[-2].a.dtype for call in int8_gemm.call_args_list] == [torch.int8] * 4
