"""`h3 serve`: loads the model, and serves the page and the API."""

import argparse

from h3_engine.schema.validators import validate_integer
from h3_engine.utils.library_imports import configure_minimal_imports
from h3_engine.utils.progress import print_status
from h3_studio.cli.console import translate_package_errors

MAX_WORKERS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", help="The address to listen on. Default: GRADIO_SERVER_NAME, else 127.0.0.1.")
    parser.add_argument("--port", type=int, help="Default: GRADIO_SERVER_PORT, else the first free port from 7860.")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="Runs N jobs at a time, each on its own GPU, with Ray. Default: one."
    )


def run(args: argparse.Namespace) -> int:
    if args.port is not None:
        validate_integer("--port", args.port, 1, 65535)
    if args.workers is not None:
        validate_integer("--workers", args.workers, 1, MAX_WORKERS)
    import spaces  # noqa: F401 (on ZeroGPU it must be imported before torch)

    with configure_minimal_imports():
        import h3_core
        from h3_studio.server import serve

    with translate_package_errors():
        model = h3_core.load(progress=print_status)
    print_status(model.status())
    serve(model, args.host, args.port, args.workers)
    return 0
