import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from h3_engine.kernels.linear_methods import Int8LinearMethod, WeightOnlyInt8LinearMethod, get_linear_method
from h3_engine.kernels.operands import LoraColumns, LoraOperand
from h3_engine.model.linear import FusedLinear
from h3_engine.settings import Precision
from tests.support.generation import make_generator
from tests.support.measures import compute_relative_error

MAX_WEIGHT_ERRORS = {"fp32": 1e-7, "bf16": 1e-7, "int8": 0.01, "fp8": 0.04, "nvfp4": 0.12}


@pytest.mark.parametrize("precision", Precision)
def test_packed_weight_round_trips(precision):
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    layer = FusedLinear(256, 64, get_linear_method(precision), torch.float32, swiglu=True)
    packed = layer.pack_weight(weight)
    assert {k: (x.shape, x.dtype) for k, x in packed.items()} == {
        k: (x.shape, x.dtype) for k, x in layer.state_dict().items()
    }
    layer.load_state_dict(packed, assign=True)
    assert compute_relative_error(layer.unpack_weight(), weight) < MAX_WEIGHT_ERRORS[precision]


def measure_activation_error(method, x, rows):
    """Return the error of `rows` of the output, without that of the weight's quantization."""
    layer = FusedLinear(256, 64, method, torch.bfloat16)
    layer.load_state_dict(layer.pack_weight(torch.randn(64, 256, generator=make_generator(0))), assign=True)
    return compute_relative_error(layer(x)[rows].float(), x[rows].float() @ layer.unpack_weight().T)


def test_nvfp4_outlier_does_not_affect_other_rows():
    method, x = get_linear_method(Precision.NVFP4), torch.randn(32, 256, generator=make_generator(1)).bfloat16()
    error = measure_activation_error(method, x, slice(1, None))
    x[0, 0] = 368_640  # H3's largest published activation
    assert measure_activation_error(method, x, slice(1, None)) == pytest.approx(error)


def test_nvfp4_weights_equal_those_of_torchao():
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    weight = torch.randn(64, 256, generator=make_generator(0)) * torch.logspace(-6, 1, 64)[:, None]
    packed = FusedLinear(256, 64, get_linear_method(Precision.NVFP4), torch.bfloat16).pack_weight(weight)
    scale, values = nvfp4_quantize(weight, 16, packed["tensor_scale"])
    assert torch.equal(packed["weight"], values)
    assert torch.equal(packed["scale"].float(), scale.float())


class LinearWithLora(FusedLinear):
    def forward(self, x, a, b):
        return super().forward(x, lora=LoraOperand(a, b, b, LoraColumns(0, 0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "operator"), [(Precision.FP8, "_scaled_mm"), (Precision.NVFP4, "fp4_matmul")])
@torch.no_grad()
def test_gpu_matmul_can_be_packaged(precision, operator):
    """A package needs any row count, no tensor constants, and `torch.cond` branches whose inputs do not alias."""
    layer = LinearWithLora(256, 256, get_linear_method(precision), torch.bfloat16)
    with FakeTensorMode():
        for name, (shape, dtype) in layer.method.get_parameter_specs(layer).items():
            setattr(layer, name, torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="cuda"), False))
        inputs = tuple(torch.empty(num_rows, 256, dtype=torch.bfloat16, device="cuda") for num_rows in (301, 64, 64))
    per_token, per_rank = {0: torch.export.Dim("tokens", max=2**18)}, {0: torch.export.Dim("rank", min=16, max=1024)}
    exported = torch.export.export(layer, inputs, dynamic_shapes=(per_token, per_rank, per_rank), strict=True)
    nodes = [node for module in exported.graph_module.modules() for node in module.graph.nodes]
    assert sum(operator in str(node.target) for node in nodes) == 2
    assert not any("lift_fresh" in str(node.target) for node in nodes)
    (cond,) = (node for node in nodes if node.target is torch.ops.higher_order.cond)
    assert not any("numpy_T" in str(operand.target) for operand in cond.args[3])


def test_weight_only_method_does_not_round_activations_to_int8():
    x = torch.randn(32, 256, generator=make_generator(1)).bfloat16()
    methods = WeightOnlyInt8LinearMethod(), Int8LinearMethod()
    weight_only_error, int8_error = (measure_activation_error(method, x, slice(None)) for method in methods)
    assert weight_only_error < 0.003 < int8_error


def test_only_fp8_and_nvfp4_import_torchao(monkeypatch):
    monkeypatch.setitem(sys.modules, "h3_engine.kernels.torchao", None)
    for precision in (Precision.FP32, Precision.BF16, Precision.INT8):
        get_linear_method(precision)
    with pytest.raises(ImportError):
        get_linear_method(Precision.FP8)
