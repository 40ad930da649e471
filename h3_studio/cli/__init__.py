"""The `h3` command. A subcommand imports torch only when it needs it, so help and usage errors are immediate."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import NoReturn

from h3_engine.distributed.env import get_world_size, wrap_command
from h3_engine.errors import H3Error, InputError
from h3_engine.utils.atomic_files import is_disk_full
from h3_engine.utils.progress import print_status
from h3_studio.cli.console import TerminationInterrupt, get_exit_code, interrupt_on_termination, print_error

# Each module has add_arguments(parser) and run(args), which returns the exit code.
COMMANDS = {
    "serve": ("h3_studio.cli.serve", "serve the page and the API"),
    "generate": ("h3_studio.cli.generate", "generate a clip with audio from a prompt, keyframes or references"),
    "stream": ("h3_studio.cli.stream", "generate a video chunk by chunk, so that it can be played meanwhile"),
    "convert": ("h3_studio.cli.convert", "convert the checkpoint into a weight store"),
    "compile": ("h3_studio.cli.compile", "build and verify the compiled package for this machine"),
    "doctor": ("h3_studio.cli.doctor", "print the GPU, kernels, memory, disk and files, and what will fit"),
    "bench": ("benchmarks.cli", "benchmark the model on this machine"),
    "train": ("h3_studio.cli.train", "train or distill a LoRA on a directory of clips"),
    "deploy": ("h3_studio.cli.deploy", "create or update a Space"),
}


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help.")


def make_parser(command_name: str | None) -> argparse.ArgumentParser:
    """Return the parser with the arguments of `command_name`. The other subcommands' modules are not imported."""
    parser = _ArgumentParser(prog="h3", description="MiniMax-H3: video with sound. H3_* variables select the model.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == command_name:
            module = importlib.import_module(module_name)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    command_name = argv[0] if argv else None
    try:
        # A rank that waits in a collective would not run a Python handler, so ranks install their own where they can.
        with interrupt_on_termination() if get_world_size() == 1 else nullcontext(), wrap_command(command_name):
            args = make_parser(command_name).parse_args(argv)
            return args.run(args)
    except H3Error as error:
        print_error(error)
        return get_exit_code(error)
    except KeyboardInterrupt as interrupt:
        with suppress(OSError):  # after SIGHUP there is no terminal
            for note in getattr(interrupt, "__notes__", ()):
                print_status(f"h3: {note}")
        return interrupt.exit_code if isinstance(interrupt, TerminationInterrupt) else 130
    except Exception as error:
        if not is_disk_full(error):
            raise
        print_error(H3Error(f"The disk is full ({error}); free some space and run again."))  # a library's own write
        return 1
