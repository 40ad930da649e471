"""h3 compile"""

import argparse
import os

from h3_engine.errors import InputError
from h3_engine.utils.library_imports import configure_minimal_imports
from h3_engine.utils.progress import print_status
from h3_studio.cli.console import translate_package_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="also rebuild the stacks that are up to date")
    parser.add_argument("--upload", action="store_true", help="upload the package to H3_AOTI_REPO")
    parser.add_argument("--replace", action="store_true", help="upload even over a package with another fingerprint")
    parser.add_argument("--job", action="store_true", help="build and upload on a Hugging Face Job, which is billed")


def run(args: argparse.Namespace) -> int:
    if args.replace and not (args.upload or args.job):
        raise InputError("--replace is about the uploaded package; add --upload or --job.")
    if args.upload and not os.environ.get("H3_AOTI_REPO", "").strip():
        raise InputError("--upload has no destination; set H3_AOTI_REPO to a Hub id or a directory.")
    with configure_minimal_imports():
        import h3_aoti
        import h3_core

    settings = h3_core.read_settings()
    with translate_package_errors():
        if args.job:  # a Job has no earlier package, so it builds every stack
            from h3_studio.deploy.compile_job import start_compile_job

            print(start_compile_job(settings, args.replace))
            return 0
        model = h3_core.load(settings, compiled=False, progress=print_status)
        for line in h3_core.build_package(model, args.force):
            print_status(line)
        print(h3_aoti.upload(model.package_dir, model.package_key, args.replace) if args.upload else model.package_dir)
    return 0
