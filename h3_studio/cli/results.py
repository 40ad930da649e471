"""Prints the progress and the results of `h3 generate` and `h3 stream`."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from typing import Any, TextIO

from tqdm import tqdm

from h3_engine.distributed.env import get_rank
from h3_engine.errors import H3Error
from h3_engine.utils.progress import print_status
from h3_studio.cli.console import print_error
from h3_studio.service.formatting import format_estimate, format_report, format_rewrite

Result = dict[str, Any] | H3Error  # a clip's report, a dry run's estimate, or the error of a batch line


@contextmanager
def open_progress_line() -> Iterator[tqdm]:
    """Yield a status line for rank 0's terminal. Meanwhile redirect stdout, so that no library corrupts the JSON."""
    progress_line = tqdm(disable=None if get_rank() == 0 else True, leave=False, bar_format="{desc}")
    with redirect_stdout(sys.stderr), closing(progress_line):
        yield progress_line


def print_result(args: argparse.Namespace, stdout: TextIO, result: Result) -> None:
    if isinstance(result, H3Error):
        print_error(result)
        if args.json:
            print(json.dumps({"error": str(result)}), file=stdout, flush=True)
        return
    if args.json:
        print(json.dumps(result), file=stdout, flush=True)
        return
    lines = [format_estimate(result) if args.dry_run else f"{result['output']}: {format_report(result)}"]
    lines += [f"Reference {number} is {' and '.join(labels)}." for number, labels in enumerate(result["labels"], 1)]
    if result.get("rewritten_by"):
        prompts = result.get("shot_prompts") or [result["prompt"], *result["window_prompts"]]
        lines += [format_rewrite(result["rewritten_by"]), "\n---\n".join(prompts)]
    print(*lines, sep="\n", file=stdout, flush=True)
    for warning in result["warnings"]:
        print_status(f"h3: warning: {warning}")
    for note in result["prompt_notes"]:
        print_status(f"h3: prompt: {note}")
