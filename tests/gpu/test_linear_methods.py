"""The text encoder's weight-only kernel, and fp8, on a GPU."""

import pytest
import torch

import h3_aoti
from benchmarks.synthetic_weights import random_part
from h3_engine.compilation.stack_specs import make_stack_specs
from h3_engine.kernels.backend import select_backend
from h3_engine.kernels.linear_methods import WeightOnlyInt8LinearMethod, get_linear_method, is_precision_supported
from h3_engine.model.linear import FusedLinear
from h3_engine.model.registry import create_empty_component
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_released_configs
from tests.support.measures import compute_relative_error

CUDA = torch.device("cuda")


@pytest.fixture
def fp8_method():
    if not is_precision_supported(Precision.FP8, torch.cuda.get_device_capability()):
        pytest.skip("This GPU has no fp8.")
    return get_linear_method(Precision.FP8)


def measure_linear_error(method, num_rows):
    """At the sizes of the transformer's down-projection."""
    x, weight = torch.randn(num_rows, 14_336, device=CUDA).bfloat16(), torch.randn(5376, 14_336, device=CUDA)
    layer = FusedLinear(14_336, 5376, method, torch.bfloat16, select_backend(CUDA))
    layer.load_state_dict(layer.pack_weight(weight), assign=True)
    return compute_relative_error(layer(x).float(), x.float() @ layer.unpack_weight().T)


@pytest.mark.parametrize("num_rows", [1, 16, 1050])
def test_weight_only_linear_has_bf16_error(num_rows):
    assert measure_linear_error(WeightOnlyInt8LinearMethod(), num_rows) < 0.004


@pytest.mark.parametrize("num_rows", [1, 127, 256, 257])
def test_fp8_linear_takes_few_rows(fp8_method, num_rows):
    assert measure_linear_error(fp8_method, num_rows) < 0.04


@pytest.mark.usefixtures("fp8_method", "isolated_inference")
def test_fp8_package_matches_uncompiled_block(tmp_path):
    configs, precision = get_released_configs(), Precision.FP8
    components = {name: create_empty_component(name, configs[name], precision) for name in ("vae", "text_encoder")}
    config = configs["transformer"] | {"num_layers": 1}
    components["transformer"] = random_part("transformer", config, precision, CUDA, backend=select_backend(CUDA))
    spec = make_stack_specs(components, precision, on_gpu=True)[0]
    stack = h3_aoti.Stack(**vars(spec) | {"check_lengths": (127, 4096)})
    print(*h3_aoti.build([stack], tmp_path, CUDA), sep="\n")
    checks = h3_aoti.read_manifest(tmp_path / "package")["stacks"][stack.name]["checks"]
    assert {check["rows"] for check in checks} == {127, 4096}
    assert max(check["error"] for check in checks) < stack.tolerance
