"""Reads batch files, which have one JSON request per line, and finds the dependencies between lines."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from h3_engine import limits
from h3_engine.errors import H3Error, InputError
from h3_engine.schema.options import get_options, list_input_files
from h3_engine.schema.request import Request
from h3_engine.schema.serialization import (
    get_variation_paths,
    normalize_keys,
    parse_request,
    resolve_path,
)
from h3_engine.schema.validators import make_unique_dict, validate_text
from h3_engine.utils.paths import check_input_file, get_display_name


class BatchLine(NamedTuple):
    line_number: int
    request: Request
    output: Path

    @property
    def output_paths(self) -> list[Path]:
        return get_variation_paths(self.output, self.request.variations)


class FailedOutputs:
    """The outputs of lines that failed. A file at such a path is incomplete, or left from an earlier run."""

    def __init__(self) -> None:
        self._line_numbers: dict[str, int] = {}

    def add_paths(self, paths: Sequence[Path], line_number: int) -> None:
        self._line_numbers |= dict.fromkeys(map(os.path.realpath, paths), line_number)

    def discard_paths(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self._line_numbers.pop(os.path.realpath(path), None)

    def check_inputs(self, request: Request) -> None:
        for path in list_input_files(request):
            if line_number := self._line_numbers.get(os.path.realpath(path)):
                message = f"{get_display_name(path)} is the output of line {line_number}, which failed."
                raise InputError(message, code="dependency_failed")


def read_batch(path: Path) -> Iterator[BatchLine | H3Error]:
    """Yield each non-blank line, or its error. Raise InputError if the whole file is unusable."""
    name = get_display_name(path)
    check_input_file(path, limits.MAX_BATCH_BYTES)
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content), "surrogateescape")  # a bad byte fails only its line
    except UnicodeDecodeError:
        raise InputError(f"{name} is not a text file; save it as UTF-8.") from None
    if not text.strip():
        raise InputError(f"{name} holds no requests; write one JSON object per line.")

    protected_paths = {os.path.realpath(path): "is the batch file"}  # with the reason not to overwrite each
    failed_outputs = FailedOutputs()
    for line_number, line_text in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if not line_text.strip():
            continue
        try:
            line = BatchLine(line_number, *_parse_line(line_text, path.parent))
            _reserve_paths(line, protected_paths)
            failed_outputs.check_inputs(line.request)
        except InputError as error:
            failed_outputs.add_paths(_find_output_paths(line_text, path.parent), line_number)
            yield make_line_error(error, path, line_number)
        else:
            failed_outputs.discard_paths(line.output_paths)
            yield line


def make_line_error(error: Exception, batch_path: Path, line_number: int) -> H3Error:
    """Return `error` as an H3Error whose message starts with the file name and the line number."""
    message = f"{get_display_name(batch_path)}, line {line_number}: {str(error) or type(error).__name__}"
    if isinstance(error, InputError):
        return InputError(message, code=error.code, param=error.param)
    return H3Error(message)


def group_dependent_lines(lines: Sequence[BatchLine | H3Error]) -> list[list[int]]:
    """Return the lines' indices in chains. A line that reads another line's output follows it in the same chain."""
    chains: dict[int, list[int]] = {}  # by the index of their last line
    writer_indices: dict[str, int] = {}  # by output path
    for index, line in enumerate(lines):
        dependencies: set[int] = set()
        if isinstance(line, BatchLine):
            input_paths = map(os.path.realpath, list_input_files(line.request))
            dependencies = {writer_indices[path] for path in input_paths if path in writer_indices}
            writer_indices |= dict.fromkeys(map(os.path.realpath, line.output_paths), index)
        keys = [key for key, chain in chains.items() if dependencies.intersection(chain)] if dependencies else []
        chains[index] = [*sorted(earlier_index for key in keys for earlier_index in chains.pop(key)), index]
    return sorted(chains.values())


def _parse_line(text: str, base_directory: Path) -> tuple[Request, Path]:
    try:
        obj = json.loads(validate_text("The line", text).strip(), object_pairs_hook=make_unique_dict)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"The line is not valid JSON{column}; write each request as one object on one line.") from None
    values = normalize_keys(obj, [*(option.key for option in get_options(Request)), "output"])
    output = resolve_path("output", values.pop("output", None), base_directory)
    return parse_request(values, base_directory), output


def _find_output_paths(text: str, base_directory: Path) -> list[Path]:
    """Return the paths that an invalid line was meant to write. It may not even be JSON."""
    if output := re.search(r'"output"\s*:\s*("(?:[^"\\]|\\.)*")', text):
        variations = re.search(r'"variations"\s*:\s*"?(\d{1,9})', text)
        num_variations = min(int(variations[1]), limits.MAX_VARIATIONS) if variations else 1
        with suppress(ValueError):
            return get_variation_paths(resolve_path("output", json.loads(output[1]), base_directory), num_variations)
    return []


def _reserve_paths(line: BatchLine, protected_paths: dict[str, str]) -> None:
    """Add the line's inputs and outputs to `protected_paths`. Raise if an output is already there."""
    for path in list_input_files(line.request):
        protected_paths.setdefault(os.path.realpath(path), f"is an input of line {line.line_number}")
    for path in line.output_paths:
        if reason := protected_paths.get(os.path.realpath(path)):
            raise InputError(f"output {get_display_name(path)} {reason}; choose another name.", param="output")
    for path in line.output_paths:
        protected_paths[os.path.realpath(path)] = f"is also the output of line {line.line_number}"
