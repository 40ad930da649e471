"""What a new worker costs beyond a warm one: startup with and without a package, and copying weights to the GPU."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import h3_core
from benchmarks.end_to_end import RequestCase, measure_request, release_device_memory

SHORT_CASE = RequestCase("short", "512x288", 2, 1, keyframes=("first_frame",))


def measure_startup(model: h3_core.Model, compiled: bool) -> dict[str, Any]:
    """Run in a fresh process with an empty Triton cache. Random weights are sampled on the GPU, so none is copied."""
    release_device_memory(model)
    settings = model.settings
    with tempfile.TemporaryDirectory() as temp_directory:
        variables = {"H3_MODEL_REPO": settings.model_repo, "H3_QUANT": settings.quant, "H3_AOTI": str(int(compiled))}
        variables |= {"TRITON_CACHE_DIR": f"{temp_directory}/triton", "CUDA_CACHE_PATH": f"{temp_directory}/cuda"}
        command = [sys.executable, "-m", __name__, temp_directory]
        process = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if process.returncode:
            raise h3_core.H3Error(f"The cold-start process failed: {process.stderr[-1500:]}")
        num_kernels = len(list(Path(temp_directory, "triton").rglob("*.cubin")))
    return json.loads(process.stdout.splitlines()[-1]) | {"kernels_compiled": num_kernels}


def measure_weight_copy(model: h3_core.Model, case: RequestCase, directory: Path) -> dict[str, Any]:
    """Compare a request whose weights start in host memory with the same request on resident weights."""
    weights, names = model.engine.weights, ("text_encoder", "transformer", "vae", "audio_vae")
    weights.keep_on_host(*names)
    num_bytes = sum(tensor.nbytes for name in names for tensor in weights.components[name].parameters())
    release_device_memory(model)
    return _compare_cold_and_warm(model, case, directory) | {"gigabytes": round(num_bytes / 1e9, 1)}


def _compare_cold_and_warm(model: h3_core.Model, case: RequestCase, directory: Path) -> dict[str, Any]:
    cold, warm = (measure_request(model, case, directory) for _ in range(2))
    extra_seconds = round(cold["seconds"] - warm["seconds"], 2)
    return {"extra_seconds": extra_seconds, "cold": cold["stages"], "warm": warm["stages"]}


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(_compare_cold_and_warm(h3_core.load(), SHORT_CASE, Path(sys.argv[1]))))
