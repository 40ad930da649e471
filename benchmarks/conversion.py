"""The disk and host memory that a conversion takes, and the time that a cold worker spends copying weights.

python -m benchmarks.conversion measure   converts a few full-size blocks of each component, downloaded over loopback
python -m benchmarks.conversion derive    the disk for all of H3_MODEL_REPO, from its configs and indexes alone
python -m benchmarks.conversion upload    seconds to copy each component of H3_MODEL_REPO to the GPU
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor

from h3_engine.settings import Precision, Settings, read_settings
from h3_engine.utils.atomic_files import write_json
from h3_engine.utils.hub import Pin
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.configs import (
    create_empty_reference_model,
    get_released_configs,
    get_weights_stem,
    write_metadata_files,
)
from h3_engine.weights.conversion.converter import CONVERSION_ORDER
from h3_engine.weights.conversion.execution import run_conversion_tasks
from h3_engine.weights.conversion.shards import schedule_shards
from h3_engine.weights.conversion.tasks import ConversionTask, plan_conversion
from h3_engine.weights.load import load_weights
from h3_engine.weights.random_init import create_generator, sample_parameter
from h3_engine.weights.source import open_checkpoint

_REPO, _COMMIT = "loopback/blocks", "0" * 40


def get_released_tensor_specs(component: str, config: dict[str, Any]) -> dict[str, Tensor]:
    """Return meta tensors with the released dtypes: float32 for the VAEs and diffusers' fp32 layers, else bf16."""
    model = create_empty_reference_model(component, config)
    fp32_modules = getattr(model, "_keep_in_fp32_modules", None) or ()
    return {
        name: tensor if component.endswith("vae") or name.split(".")[0] in fp32_modules else tensor.bfloat16()
        for name, tensor in model.state_dict().items()
    }


def _plan_tasks(checkpoint: Checkpoint, precision: Precision, store: Path) -> list[ConversionTask]:
    components = [name for name in CONVERSION_ORDER if name in checkpoint.configs]
    return [
        task for name in components for task in plan_conversion(checkpoint, name, precision, store, "benchmark", ())
    ]


def _simulate_disk_usage(checkpoint: Checkpoint, tasks: Sequence[ConversionTask]) -> dict[str, int]:
    """Return upper bounds in bytes: each download counts at its full size from its start."""
    shard_bytes: Counter[str] = Counter()
    for component, source in {task.source.name: task.source for task in tasks}.items():
        for name, tensor in get_released_tensor_specs(component, checkpoint.configs[component]).items():
            if name in source.shard_map:  # the miniature omits the tensors that H3 never reads
                shard_bytes[source.shard_map[name]] += tensor.nbytes
    store_bytes = peak_bytes = 0
    for task, shards_on_disk in zip(tasks, schedule_shards([task.shards for task in tasks]), strict=True):
        store_bytes += task.output_bytes
        peak_bytes = max(peak_bytes, store_bytes + sum(shard_bytes[shard] for shard in shards_on_disk))
    downloaded = sum(shard_bytes[shard] for shard in {shard for task in tasks for shard in task.shards})
    return {"released": shard_bytes.total(), "downloaded": downloaded, "store": store_bytes, "peak": peak_bytes}


def estimate_disk_usage(checkpoint: Checkpoint, precision: Precision) -> dict[str, int]:
    """Return bytes. Raises if an index names a tensor that the conversion neither uses nor skips on purpose."""
    return _simulate_disk_usage(checkpoint, _plan_tasks(checkpoint, precision, Path()))


def _write_partial_checkpoint(directory: Path, num_blocks: int) -> None:
    """Write the released sizes with one transformer and a shard per block. Only the first `num_blocks` shards exist."""
    configs = {name: config for name, config in get_released_configs().items() if name != "transformer_ref"}
    write_metadata_files(directory, configs)
    for component, config in configs.items():
        specs, shard_map = get_released_tensor_specs(component, config), {}
        for name in specs:
            block = re.search(r"(?:transformer_blocks|language_model\.layers)\.(\d+)\.", name)
            shard_map[name] = f"{block[1] if block else 'head' if name == 'lm_head.weight' else 'outer'}.safetensors"
        index_path = directory / component / f"{get_weights_stem(component)}.safetensors.index.json"
        write_json(index_path, {"weight_map": shard_map})
        for shard in (f"{stem}.safetensors" for stem in ("outer", *range(num_blocks))):
            if names := [name for name in specs if shard_map[name] == shard]:
                tensors = {name: sample_parameter(name, specs[name], create_generator(0, name)) for name in names}
                save_file(tensors, directory / component / shard)


class _ShardRequestHandler(SimpleHTTPRequestHandler):
    """Serves a directory with enough of the Hub's protocol for `hf_hub_download`."""

    def translate_path(self, path: str) -> str:
        return super().translate_path(path.removeprefix(f"/{_REPO}/resolve/{_COMMIT}"))

    def end_headers(self) -> None:
        self.send_header("X-Repo-Commit", _COMMIT)
        self.send_header("ETag", "shard")
        super().end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def _get_directory_size(directory: Path) -> int:
    num_bytes = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                num_bytes += Path(parent, name).stat().st_size
    return num_bytes


def _convert_partial_checkpoint(source: Path, store: Path, precision: Precision) -> dict[str, float]:
    files = {path.relative_to(source).as_posix(): path.stat().st_size for path in source.glob("*/*.safetensors")}
    checkpoint = open_checkpoint(Settings(str(source), precision, "cpu", store))
    checkpoint = replace(checkpoint, pin=Pin(_REPO, _COMMIT, files))
    tasks = [task for task in _plan_tasks(checkpoint, precision, store) if files.keys() >= set(task.shards)]
    estimate = _simulate_disk_usage(checkpoint, tasks)
    samples, finished, process = [], threading.Event(), psutil.Process()

    def sample_usage() -> None:
        while not finished.wait(0.01):
            samples.append((_get_directory_size(store), process.memory_info().rss))

    threading.Thread(target=sample_usage, daemon=True).start()
    started = time.perf_counter()
    run_conversion_tasks(store, tasks, lambda line: print(f"{time.perf_counter() - started:6.1f} s  {line}"))
    finished.set()
    return {
        "seconds": round(time.perf_counter() - started),
        "downloaded": estimate["downloaded"],
        "store": _get_directory_size(store),
        "derived_peak_disk": estimate["peak"],
        "peak_disk": max(disk for disk, _ in samples),
        "peak_memory": max(memory for _, memory in samples),  # resident, including the mapped pages of shards
    }


def measure_conversion(precision: Precision, num_blocks: int) -> dict[str, float]:
    """Needs about 30 GB of temporary disk. The conversion has its own process, so the peak memory is its own."""
    with tempfile.TemporaryDirectory() as temp_directory:
        source, store = Path(temp_directory, "source"), Path(temp_directory, "store")
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(_ShardRequestHandler, directory=str(source))) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            os.environ.update(
                HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
                HF_HOME=temp_directory,
                HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
                HF_HUB_DISABLE_PROGRESS_BARS="1",
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                pool.submit(_write_partial_checkpoint, source, num_blocks).result()
                results = pool.submit(_convert_partial_checkpoint, source, store, precision).result()
            server.shutdown()
    return results


def measure_copy_to_device(settings: Settings) -> dict[str, dict[str, float]]:
    """Time each component's copy with no compute to overlap it: an upper bound on what a cold worker adds."""
    weights, results = load_weights(open_checkpoint(settings), settings, print), {}
    for name, component in weights.components.items():
        if name != "transformer_ref" or "transformer" not in weights.components:
            weights.keep_on_host(name)
            torch.cuda.synchronize()
            started = time.perf_counter()
            with weights.on_device(name, 0):
                weights.settle()
                torch.cuda.synchronize()
            num_bytes = sum(tensor.nbytes for tensor in component.parameters())
            results[name] = {"bytes": num_bytes, "seconds": round(time.perf_counter() - started, 2)}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("measure", "derive", "upload"))
    parser.add_argument("--quant", type=Precision, choices=list(Precision), default=Precision.INT8)
    parser.add_argument("--blocks", type=int, default=3, help="of each component, for measure")
    args = parser.parse_args()
    settings = replace(read_settings(), quant=args.quant)
    results: dict[str, Any]
    if args.command == "measure":
        results = measure_conversion(args.quant, args.blocks)
    elif args.command == "derive":
        results = estimate_disk_usage(open_checkpoint(settings), args.quant)
    elif settings.device == "cuda":
        results = measure_copy_to_device(settings)
    else:
        parser.error("upload needs a GPU")
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
