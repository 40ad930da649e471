"""Command-line arguments derived from the request schema."""

import argparse
import re
from functools import partial
from typing import Any, get_origin

from h3_engine.schema.options import Option, get_options
from h3_engine.schema.request import Reference


class _SetOnLastReference(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, args: Any, value: Any, flag: str | None = None) -> None:
        if not args.ref:
            parser.error(f"{flag} goes after the --ref that it applies to")
        args.ref[-1][self.dest] = self.const if self.nargs == 0 else value


def add_request_arguments(parser: argparse.ArgumentParser, request_type: type) -> None:
    """Add an argument for each option of `request_type`. An argument that is not given is None."""
    options = get_options(request_type)
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(option.group for option in options)}
    for option in options:
        help_text = option.description.replace("%", "%%") + (" Repeat it for each." if _is_repeatable(option) else "")
        if option.is_positional:  # optional for argparse, because --batch and --storyboard replace it
            parser.add_argument(option.key, nargs="?", metavar=option.flag, help=help_text)
            continue
        add_argument = groups[option.group].add_argument
        add_argument(option.flag, help=help_text, default=None, **_get_argparse_keywords(option))
        if option.value_type is Reference:
            add_modifier = partial(add_argument, action=_SetOnLastReference)
            start_help = "The time at which the preceding --ref starts."
            add_modifier("--ref-start", dest="start", metavar="SECONDS", type=float, help=start_help)
            add_modifier("--ref-mute", dest="sound", nargs=0, const=False, help="Drops the preceding --ref's audio.")


def get_request_json(args: argparse.Namespace, request_type: type) -> dict[str, Any]:
    """Return the parsed arguments in the format of a batch line."""
    return {option.key: getattr(args, option.key) for option in get_options(request_type)}


def _is_repeatable(option: Option) -> bool:
    return option.is_list and not option.is_nested  # a nested list is given as one file


def _get_argparse_keywords(option: Option) -> dict[str, Any]:
    if option.value_type is bool:
        return {"action": argparse.BooleanOptionalAction if option.default is None else "store_true"}
    if option.choices:
        return {"choices": option.choices}
    keywords: dict[str, Any] = {"metavar": option.metavar, "action": "append" if _is_repeatable(option) else "store"}
    if option.value_type in (int, float):
        keywords["type"] = option.value_type
    elif get_origin(option.value_type) is tuple:
        keywords["type"] = _parse_time_range
    elif option.value_type is Reference:
        keywords["type"] = lambda path: {"path": path}
    elif option.item_fields and option.item_fields[0].name == "seconds":
        keywords["type"] = partial(_parse_timed_item, option)
    return keywords


def _parse_timed_item(option: Option, text: str) -> dict[str, Any]:
    match = re.match(r"[ \t]*([0-9]+\.?[0-9]*|\.[0-9]+)[ \t]*=", text)
    if not match or match.end() == len(text):
        example = "2.5=fox.png" if option.file_field else '5="It starts to rain."'
        raise argparse.ArgumentTypeError(f"write it as {option.metavar}, such as {example}")
    return {"seconds": float(match[1]), option.item_fields[1].name: text[match.end() :]}


def _parse_time_range(text: str) -> list[float]:
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+)-(\d+\.?\d*|\.\d+)", text)):
        raise argparse.ArgumentTypeError("write it as FROM-TO in seconds, such as 2-3.5")
    return [float(match[1]), float(match[2])]
