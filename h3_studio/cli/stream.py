"""`h3 stream`: its arguments, and the checks that need no torch. `stream_runner` does the rest."""

import argparse
from pathlib import Path

from h3_engine.errors import InputError
from h3_engine.schema.request import StreamRequest
from h3_engine.schema.serialization import parse_request
from h3_engine.utils.library_imports import configure_minimal_imports
from h3_studio.cli.console import translate_package_errors
from h3_studio.cli.request_arguments import add_request_arguments, get_request_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_arguments(parser, StreamRequest)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="The mp4 to write. Ctrl-C ends it early.")

    add_argument = parser.add_argument_group("results").add_argument
    add_argument("--segments", metavar="DIR", type=Path, help="Writes each segment there: segment-00000.mp4, ...")
    add_argument("--json", action="store_true", help="Prints only the report, as JSON.")
    add_argument("--dry-run", action="store_true", help="Plans and estimates without loading weights.")


def run(args: argparse.Namespace) -> int:
    request = parse_request(get_request_json(args, StreamRequest), Path(), StreamRequest)
    if args.output is None and not args.dry_run:
        raise InputError("No output is named; add -o stream.mp4.")
    with configure_minimal_imports():
        from h3_engine.media.fmp4 import check_segment_directory

        if args.segments is not None:
            check_segment_directory(args.segments)
            if args.output is not None and args.output.resolve() == args.segments.resolve():
                raise InputError(f"{args.output} is named for both the mp4 and the segments; give each its own name.")

        from h3_studio.cli.stream_runner import run_stream

    with translate_package_errors():
        return run_stream(request, args)
