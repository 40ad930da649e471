"""Fixtures for the tests of the Triton kernels."""

import pytest


@pytest.fixture(scope="session")
def released_size_stacks():
    """The int8 `StackSpec`s at the released sizes, on the meta device. The stream stack has an int8 KV cache."""
    from h3_engine.compilation.stack_specs import make_stack_specs
    from h3_engine.kernels.configs import GPU_ARCHS
    from h3_engine.kernels.triton.backend import TritonBackend
    from h3_engine.model.addons import create_empty_addon
    from h3_engine.model.registry import create_empty_component
    from h3_engine.settings import Precision
    from h3_engine.weights.configs import get_released_configs

    configs, backend = get_released_configs(), TritonBackend(config=GPU_ARCHS[90].default_config)
    components = {
        name: create_empty_component(name, configs[name], Precision.INT8, backend)
        for name in ("transformer", "vae", "text_encoder")
    }
    components |= {
        name: create_empty_addon(name, configs, Precision.INT8, backend) for name in ("light_decoder", "pixel_head")
    }
    return make_stack_specs(components, Precision.INT8, on_gpu=False)
