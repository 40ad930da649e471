"""Helpers for tests of checkpoints, conversion and stores."""

import json
from itertools import count

import torch
from safetensors.torch import load_file

from benchmarks.synthetic_weights import convert_in_memory
from h3_engine.model.registry import create_empty_component
from h3_engine.settings import Precision
from h3_engine.weights.conversion.converter import convert_checkpoint
from h3_engine.weights.conversion.rules import TIME_EMBEDDER_LINEARS
from h3_engine.weights.folds import FoldRequest
from h3_engine.weights.load import load_weights
from h3_engine.weights.source import open_checkpoint
from tests.support.checkpoints import make_settings


class ConversionInterruptedError(Exception):
    pass


def interrupt_after(line_count):
    """Return a progress callback that raises after `line_count` files. Use it with the `report_every_file` fixture."""
    counter = count(1)

    def report_progress(line):
        if line.startswith("Converted") and next(counter) >= line_count:
            raise ConversionInterruptedError

    return report_progress


def list_converted_files(lines):
    """Return the names in the progress `lines` of a conversion."""
    return [line.split()[4] for line in lines if line.startswith("Converted")]


def open_and_convert(settings, progress=None, folds=()):
    return convert_checkpoint(open_checkpoint(settings), settings, progress, folds)


def open_and_load(settings, progress=None, folds=()):
    return load_weights(open_checkpoint(settings), settings, progress, folds)


def load_released_tensors(directory, component):
    return {name: x for path in (directory / component).glob("*.safetensors") for name, x in load_file(path).items()}


def assert_converted_from(weights, directory, precision=Precision.FP32):
    """Assert that `weights` are bit-identical to an in-memory conversion of the checkpoint in `directory`."""
    configs = open_checkpoint(make_settings(model_repo=directory)).configs
    assert weights.components.keys() == configs.keys()
    for name, component in weights.components.items():
        empty_component = create_empty_component(name, configs[name], precision)
        expected = convert_in_memory(empty_component, load_released_tensors(directory, name)).state_dict()
        for key, tensor in component.state_dict().items():
            assert tensor.view(torch.uint8).equal(expected[key].view(torch.uint8)), key


def sample_fold_request(seed, component="transformer", sizes=(32, 64, 32)):
    """Return a request with random rank-4 deltas. `sizes` are the time embedder's input, hidden and output sizes."""
    generator = torch.Generator().manual_seed(seed)
    deltas = {
        name: (
            torch.randn(4, in_features, generator=generator) / in_features**0.5,
            torch.randn(out_features, 4, generator=generator) / 4,
        )
        for name, in_features, out_features in zip(TIME_EMBEDDER_LINEARS, sizes, sizes[1:], strict=False)
    }
    return FoldRequest(component, deltas)


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_weight_downloads(hub):
    return [path for path in hub.get_downloaded_paths() if path.endswith(".safetensors")]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-8])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
