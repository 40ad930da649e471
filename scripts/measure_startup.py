"""The seconds from starting `h3 generate` to its first work on the device.

python -m scripts.measure_startup [PRESET]

It uses H3_MODEL_REPO, or else random weights at the released sizes. The baseline imports every optional library.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from h3_engine.utils.library_imports import configure_imports, configure_minimal_imports
from h3_studio.cli import generate, main

_IMPORT_CONTEXTS = {"current": configure_minimal_imports, "baseline": configure_imports}


def measure_command_startup(preset: str, variant: str) -> dict[str, object]:
    environment = {"H3_MODEL_REPO": "random", "H3_QUANT": "int8", **os.environ}
    command = [sys.executable, "-m", "scripts.measure_startup", preset, variant, str(time.time())]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def _run_until_first_task(preset: str, variant: str, start_time: float) -> None:
    result: dict[str, object] = {"variant": variant}

    @contextmanager
    def import_and_patch() -> Iterator[None]:
        with _IMPORT_CONTEXTS[variant]():
            yield
        import torch

        import h3_core

        def report_and_exit(model: h3_core.Model, *_: object) -> None:
            torch.ones(1, device=model.engine.device).sum().item()
            result.update(seconds=round(time.time() - start_time, 2), cpu_seconds=round(time.process_time(), 2))
            print(json.dumps(result | {"device": model.settings.device}), file=sys.__stdout__, flush=True)
            output_directory.cleanup()
            os._exit(0)

        result["import_seconds"] = round(time.time() - start_time, 2)
        patch.object(h3_core.Model, "run_task", report_and_exit).start()

    output_directory = tempfile.TemporaryDirectory()
    arguments = ["A red fox trots through snow.", f"--preset={preset}", "-o", f"{output_directory.name}/fox.mp4"]
    with patch.object(generate, "configure_minimal_imports", import_and_patch):
        sys.exit(main(["generate", *arguments]) or "The command ended without running a task.")


if __name__ == "__main__":
    preset, *child_arguments = sys.argv[1:] or ["quality"]
    if child_arguments:
        _run_until_first_task(preset, child_arguments[0], float(child_arguments[1]))
    for index, variant in enumerate(("current", *_IMPORT_CONTEXTS)):  # the first run also fills the page cache
        print(json.dumps(measure_command_startup(preset, variant) | {"is_first_run": index == 0}), flush=True)
