import pkgutil
import sys

import pytest
import torch

import h3_engine.kernels
from h3_engine.compilation import source_digest
from h3_engine.compilation.example_inputs import copy_with_random_weights
from h3_engine.compilation.source_digest import compute_source_digest, find_source_modules
from h3_engine.compilation.stack_specs import make_stack_specs
from h3_engine.model.registry import create_empty_component
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_test_configs

CPU = torch.device("cpu")


def make_specs(precision=Precision.INT8):
    configs, names = get_test_configs(), ("transformer", "vae", "text_encoder")
    components = {name: create_empty_component(name, configs[name], precision) for name in names}
    return make_stack_specs(components, precision, on_gpu=False)


@pytest.fixture(scope="module")
def specs():
    return make_specs()


def edit_source(monkeypatch, edited_name):
    read_source = source_digest.read_module_source
    monkeypatch.setattr(
        source_digest, "read_module_source", lambda name: read_source(name) + "#" * (name == edited_name)
    )


def trace_engine_modules(call):
    """Return the engine modules whose functions run during `call`."""
    names = set()
    sys.setprofile(lambda frame, event, _: event == "call" and names.add(frame.f_globals.get("__name__", "")))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {name for name in names if name.startswith("h3_engine.")}


@pytest.mark.slow
@pytest.mark.parametrize("precision", list(Precision))
@torch.no_grad()
def test_executed_modules_are_covered(precision):
    for spec in make_specs(precision):
        block = copy_with_random_weights(spec.blocks[0], CPU)
        inputs = [spec.inputs(spec.export_length, variant, CPU) for variant in (0, 3)]
        executed = trace_engine_modules(lambda block=block, inputs=inputs: [block(*arguments) for arguments in inputs])
        assert type(block).__module__ in executed
        assert executed <= find_source_modules(block), spec.name


def test_lazily_imported_kernels_are_covered(specs):
    """The GPU kernels cannot be traced here, so every module of the package must be covered."""
    modules = pkgutil.walk_packages(h3_engine.kernels.__path__, "h3_engine.kernels.")
    names = {module.name for module in modules if not module.ispkg}
    assert "h3_engine.kernels.triton.attention" in names
    for spec in specs:
        assert names <= find_source_modules(spec.blocks[0])


def test_each_covered_module_changes_digest(specs, monkeypatch):
    block = specs[0].blocks[0]
    digest = compute_source_digest(block)
    for name in find_source_modules(block):
        with monkeypatch.context() as patches:
            edit_source(patches, name)
            assert compute_source_digest(block) != digest, name


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("model.block", ["transformer_blocks", "stream_blocks"]),
        ("model.video_vae", ["decoder_blocks"]),
        ("model.text_encoder", ["conditioner_layers"]),
        ("model.transformer", []),
    ],
)
def test_edit_invalidates_only_dependent_stacks(specs, monkeypatch, module, expected):
    edit_source(monkeypatch, f"h3_engine.{module}")
    assert [
        old.name for old, new in zip(specs, make_specs(), strict=True) if old.signature != new.signature
    ] == expected


@pytest.mark.parametrize("statement", ["import h3_engine.kernels.moved", "from h3_engine.kernels import moved"])
def test_missing_module_raises(specs, monkeypatch, statement):
    read_source = source_digest.read_module_source
    monkeypatch.setattr(source_digest, "read_module_source", lambda name: f"{read_source(name)}\ndef f(): {statement}")
    monkeypatch.setattr(source_digest, "_list_imports", source_digest._list_imports.__wrapped__)  # without its cache
    with pytest.raises(ModuleNotFoundError, match=r"h3_engine\.kernels\.moved"):
        compute_source_digest(specs[0].blocks[0])


def test_block_outside_engine_raises():
    with pytest.raises(ValueError, match="not defined in h3_engine"):
        compute_source_digest(torch.nn.Identity())
