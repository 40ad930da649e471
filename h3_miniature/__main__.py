"""python -m h3_miniature train -o DIRECTORY, and python -m h3_miniature score DIRECTORY."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from h3_engine.errors import GenerationError, H3Error, InputError
from h3_engine.schema.validators import make_value_error, validate_integer, validate_number
from h3_engine.utils.library_warnings import filter_library_warnings


def _run_train(args: argparse.Namespace) -> None:
    scale = validate_number("--share", args.share, 1e-4, 10)
    import torch
    from torch._inductor.exc import InductorError

    from h3_engine.settings import read_settings
    from h3_miniature.training import train_miniature

    try:
        train_miniature(args.output, torch.device(read_settings().device), scale, use_compile=not args.eager)
    except InductorError as error:
        cause = str(error).splitlines()[0]
        raise GenerationError(f"torch.compile failed ({cause}); run again with --eager, which resumes.") from None
    print(args.output)


def _run_score(args: argparse.Namespace) -> None:
    num_trials = validate_integer("--clips", args.clips, 1, 10_000)
    from h3_engine.settings import read_settings
    from h3_miniature.scoring import get_score_groups

    groups = get_score_groups(replace(read_settings(), model_repo=args.checkpoint), num_trials)
    if unknown := [name for name in args.only or () if name not in groups]:
        raise make_value_error("--only", unknown[0], f"choose among {', '.join(groups)}")
    for group in args.only or groups:
        for metric, results in groups[group]().items():
            passed, total = sum(results), len(results)
            print(f"{group:<11}{metric:<42}{passed:>5} of {total:<5}{passed / total:>5.0%}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m h3_miniature", description="Train or score the miniature.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train = commands.add_parser("train", help="train a miniature and its LoRAs, on the GPU if there is one")
    train.add_argument("-o", "--output", metavar="DIRECTORY", type=Path, required=True, help="resumed if it exists")
    train.add_argument("--share", type=float, default=1.0, help="scales the step count of every stage (default 1)")
    train.add_argument("--eager", action="store_true", help="disable torch.compile, which needs a C++ compiler")
    train.set_defaults(run=_run_train)
    score = commands.add_parser("score", help="run the detectors on clips from held-out prompts")
    score.add_argument("checkpoint", metavar="DIRECTORY", help="or `miniature` for the one in the package")
    score.add_argument("--clips", type=int, default=36, help="per text group; the others use fewer (default 36)")
    score.add_argument("--only", metavar="GROUP", nargs="+", help="such as text, stream or int8")
    score.set_defaults(run=_run_score)

    args = parser.parse_args(argv)
    filter_library_warnings()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("h3_miniature").setLevel(logging.INFO)
    try:
        args.run(args)
    except (H3Error, OSError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
