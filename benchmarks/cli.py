"""`h3 bench`. This module imports torch lazily, so that `--help` is quick."""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.tables import format_results
from h3_engine.errors import InputError
from h3_engine.settings import RANDOM, read_settings
from h3_engine.utils.paths import check_replaceable

SECTIONS = (
    "requests",
    "presets",
    "step-cache",
    "api",
    "baseline",
    "blocks",
    "autoencoders",
    "decoders",
    "upscaling",
    "streams",
    "tiny-stream",
    "memory",
    "cold",
)
QUICK_SECTIONS = (
    "blocks",
    "requests",
    "presets",
    "step-cache",
    "decoders",
    "upscaling",
    "streams",
    "tiny-stream",
    "memory",
)
DEFAULT_QUICK_SECTIONS = ("blocks", "requests")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--verify", action="store_true", help="compare the fast settings with bf16 on H3_MODEL_REPO")
    mode.add_argument("--quick", action="store_true", help="time uncompiled blocks: no package build and no baselines")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("-o", "--output", type=Path, default=Path("bench.json"), help="default: bench.json")
    parser.add_argument(
        "--clip",
        type=Path,
        default=Path("verify.mp4"),
        metavar="FILE",
        help="what --verify writes; default: verify.mp4",
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also plot the blocks' times, as SVG or PNG")


def run(args: argparse.Namespace) -> int:
    sections = args.only or (DEFAULT_QUICK_SECTIONS if args.quick else SECTIONS)
    _validate_arguments(args, sections)
    import torch

    import h3_core
    from benchmarks import accuracy, suite

    settings = read_settings()
    if args.verify:
        model = h3_core.load(settings, progress=_print_status)
        for line in accuracy.iter_report_lines(model):
            print(line, flush=True)
        accuracy.write_comparison_clip(model, args.clip)
        print(f"{args.clip} has the fast clip on the left, and the bf16 clip with dense attention on the right.")
        return 0
    if settings.device == "cuda" and not os.environ.get("H3_MODEL_REPO"):
        settings = replace(settings, model_repo=RANDOM)  # time does not depend on the weights' values
    model = h3_core.load(settings, compiled=not args.quick, progress=_print_status)
    needs_build = not args.quick and not (model.package.patched and model.package_dir.is_dir())
    if needs_build:
        for line in h3_core.build_package(model):
            _print_status(line)

    results = suite.describe_environment(model) | {"quick": args.quick}
    with tempfile.TemporaryDirectory() as temp_directory, torch.no_grad():
        context = suite.BenchContext(model, Path(temp_directory), results, args.quick, is_calibrated=needs_build)
        for name in sections:
            started = time.perf_counter()
            for line in suite.SECTIONS[name](context):
                _print_status(f"{name}, {time.perf_counter() - started:.0f} s: {line}")
            args.output.write_text(json.dumps(results, indent=1) + "\n")
    print(format_results(results))
    if args.chart and "blocks" in results:
        from benchmarks.chart import plot_block_speedups

        plot_block_speedups(results, args.chart)
    return 0


def _validate_arguments(args: argparse.Namespace, sections: tuple[str, ...]) -> None:
    for path in [args.clip] if args.verify else filter(None, (args.output, args.chart)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"{path.name} cannot be written; name a file in a writable directory.")
    if args.verify:
        from h3_engine.media.mp4_metadata import has_settings

        check_replaceable(args.clip, has_settings, "a clip that was generated here")
    else:
        check_replaceable(args.output, partial(_has_marker, b'"hardware":'), "a file of benchmark results")
        if args.chart:
            check_replaceable(args.chart, partial(_has_marker, b"Matplotlib"), "a chart")
    if args.quick and (unsupported := [name for name in sections if name not in QUICK_SECTIONS]):
        raise InputError(f"--quick cannot run the section {unsupported[0]}; choose from {', '.join(QUICK_SECTIONS)}.")
    if args.quick and args.chart:
        raise InputError("--chart plots speed-ups over the baseline, which --quick does not run; remove one of them.")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        raise InputError("--chart needs matplotlib; install this package with its bench extra.")


def _has_marker(marker: bytes, path: Path) -> bool:
    with path.open("rb") as file:
        return marker in file.read(4096)


def _print_status(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
