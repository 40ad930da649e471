"""`h3 generate`: its arguments, and the checks that need no torch. `generate_runner` does the rest."""

import argparse
import os
from pathlib import Path

from h3_engine.distributed.env import report_first_error
from h3_engine.errors import H3Error, InputError
from h3_engine.schema.options import get_options
from h3_engine.schema.request import Lora, Request
from h3_engine.schema.serialization import parse_request
from h3_engine.utils.library_imports import configure_minimal_imports
from h3_studio.cli.batch import BatchLine, read_batch
from h3_studio.cli.console import translate_package_errors
from h3_studio.cli.request_arguments import add_request_arguments, get_request_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_arguments(parser, Request)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="The mp4 to write.")
    parser.add_argument("--upsample", action="store_true", help="Rewrites the prompt into H3's format, and prints it.")
    parser.add_argument("--batch", metavar="FILE", type=Path, help="JSON Lines: a request per line, options as keys.")

    add_argument = parser.add_argument_group("results").add_argument
    add_argument("--json", action="store_true", help="Prints only the report, as JSON.")
    add_argument("--dry-run", action="store_true", help="Plans and estimates without loading weights.")
    add_argument("--save-inputs", metavar="DIR", type=Path, help="Writes the images and audio that the model receives.")
    add_argument("--save-latents", metavar="FILE", type=Path, help="Writes the video and audio latents as safetensors.")


@report_first_error()
def run(args: argparse.Namespace) -> int:
    work = _read_request(args) if args.batch is None else _read_batch_lines(args)
    with configure_minimal_imports():
        from h3_engine.distributed.group import open_process_group
        from h3_studio.cli.generate_runner import run_batch, run_request

    with open_process_group(), translate_package_errors():
        return run_request(work, args) if isinstance(work, Request) else run_batch(work, args)


def _read_request(args: argparse.Namespace) -> Request:
    request = parse_request(get_request_json(args, Request), Path())
    if args.output is None and not args.dry_run:
        raise InputError("No output is named; add -o clip.mp4.")
    if args.dry_run and args.save_latents is not None:
        raise InputError("--dry-run makes no latents; leave out either it or --save-latents.")
    for option in get_options(Request):
        if option.value_type is not Lora and not option.is_nested:  # a LoRA, also a shot's, may be a Hub id
            for path in option.list_files(request):
                _check_exists(option.flag, path)

    from h3_engine.planning.preflight import check_request_headers  # imports PyAV and NumPy, which --help need not

    check_request_headers(request)
    return request


def _read_batch_lines(args: argparse.Namespace) -> list[BatchLine | H3Error]:
    flags = {option.key: option.flag for option in get_options(Request)}
    flags |= {"output": "--output", "save_inputs": "--save-inputs", "save_latents": "--save-latents"}
    for key, flag in flags.items():
        if getattr(args, key) is not None:
            raise InputError(f"--batch takes each request from its own line of the file; leave out {flag}.")
    _check_exists("--batch", args.batch)
    return list(read_batch(args.batch))


def _check_exists(flag: str, path: Path | str) -> None:
    if not os.path.lexists(path):
        raise InputError(f"{flag} {str(path)!r} was not found; give the path of a file.")
