import argparse
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import TypeAdapter

from h3_engine.errors import InputError
from h3_engine.schema.options import declare_option, list_input_files, render_markdown_table
from h3_engine.schema.request import Request, StreamRequest
from h3_engine.schema.serialization import parse_request
from h3_engine.schema.validators import FilePath, Range, schema_config
from h3_studio.cli.request_arguments import add_request_arguments, get_request_json


@schema_config
@dataclass(frozen=True)
class ExtendedRequest(Request):
    narration: FilePath | None = declare_option(None, "A voice-over.", metavar="FILE")  # noqa: RUF009
    narration_gain: Annotated[float, Range(-60, 0)] = declare_option(-12.0, "The gain in dB.", metavar="DB")


def parse_command_line(*argv):
    parser = argparse.ArgumentParser()
    add_request_arguments(parser, ExtendedRequest)
    return parse_request(get_request_json(parser.parse_args(argv), ExtendedRequest), Path("base"), ExtendedRequest)


def test_new_field_becomes_flag_and_input_file():
    request = parse_command_line("A fox.", "--narration", "song.mp3", "--narration-gain", "-6")
    assert request == ExtendedRequest("A fox.", narration=Path("base/song.mp3"), narration_gain=-6)
    assert list_input_files(request) == [Path("base/song.mp3")]


def test_new_field_is_validated():
    with pytest.raises(InputError, match=r"^narration_gain is 3\.0; give a number from -60 to 0\.$"):
        parse_command_line("A fox.", "--narration-gain", "3")


def test_json_schema_has_limits_and_description():
    schema = TypeAdapter(ExtendedRequest).json_schema()["properties"]["narration_gain"]
    assert (schema["minimum"], schema["maximum"], schema["description"]) == (-60, 0, "The gain in dB.")


@pytest.mark.parametrize("request_type", [Request, StreamRequest])
def test_markdown_table_has_row_per_field(request_type):
    _, _, *rows = render_markdown_table(request_type).splitlines()
    assert [row.split("`")[1] for row in rows] == [field.name for field in fields(request_type)]
    assert {row.replace("\\|", "").count("|") for row in rows} == {6}
