"""`h3 doctor`: prints what this machine has and what it can run. It loads and converts no weights."""

import argparse

from h3_engine.settings import read_settings
from h3_engine.utils.library_imports import configure_minimal_imports
from h3_engine.utils.progress import print_status
from h3_studio.cli.console import translate_package_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verify", action="store_true", help="also read every stored weight file and check its checksum"
    )


def run(args: argparse.Namespace) -> int:
    with configure_minimal_imports():
        from h3_engine.weights.source import open_checkpoint
        from h3_engine.weights.verification import verify_cache
        from h3_studio.cli.diagnostics import describe_machine, describe_model

    settings = read_settings()
    with translate_package_errors():
        for line in describe_machine(settings):  # printed even if a later line or the checkpoint raises
            print(line, flush=True)
        checkpoint = open_checkpoint(settings)
        print(*describe_model(checkpoint, settings), sep="\n", flush=True)
    if not args.verify:
        return 0
    result = verify_cache(settings.cache, checkpoint.directory, print_status)
    print(f"Verified: {result.num_checked} weight files, and {result.num_unchecked} more have no checksum")
    for path in result.damaged_paths:
        print(f"Damaged: {path}")
    return 1 if result.damaged_paths else 0
