import signal
import subprocess
import sys

import pytest
import torch

from h3_engine.errors import CheckpointError
from h3_engine.weights.conversion.converter import get_store_directory
from h3_engine.weights.source import open_checkpoint
from tests.support.cache import REPO_ROOT
from tests.support.checkpoints import get_miniature_directory, make_environment, make_settings
from tests.support.stores import assert_converted_from, get_weight_downloads, open_and_load

CRASHING_CONVERSION = """
import os, signal
from tests.support.script import import_libraries
import_libraries()
from h3_engine.settings import read_settings
from h3_engine.weights import source, store
from h3_engine.weights.conversion import converter

def save_and_crash(tensors, path, metadata, save_file=store.save_file):
    save_file(tensors, path, metadata)
    if "transformer_ref/.block-03" in str(path):
        os.truncate(path, 5000)
        os.kill(os.getpid(), signal.SIGKILL)

store.save_file = save_and_crash
converter.convert_checkpoint(source.open_checkpoint(read_settings()), read_settings())
"""


def test_killed_conversion_resumes(hub, hub_source_settings):
    settings = hub_source_settings
    # The last bits of a fold's basis depend on the thread count.
    env = make_environment(settings.cache, H3_MODEL_REPO=settings.model_repo, OMP_NUM_THREADS=torch.get_num_threads())
    process = subprocess.run([sys.executable, "-c", CRASHING_CONVERSION], cwd=REPO_ROOT, env=env, capture_output=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    store = get_store_directory(open_checkpoint(settings), settings)
    assert list(store.rglob("*.partial"))
    with pytest.raises(CheckpointError):
        open_checkpoint(make_settings(model_repo=store))

    hub.requests.clear()
    assert_converted_from(open_and_load(settings), get_miniature_directory())
    assert not any(path.startswith(("text_encoder/", "transformer/")) for path in get_weight_downloads(hub))
    assert not list(store.rglob("*.partial"))
