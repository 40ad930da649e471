"""Declares request fields as options, and describes them to the command line, JSON, the API and the docs."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from h3_engine.schema.validators import FilePath, MaxItems, unwrap_annotation


@dataclass(frozen=True)
class Option:
    """A request field: the arguments of its `declare_option` call, and what follows from its type."""

    name: str
    annotation: Any
    default: Any  # MISSING if the option is required
    description: str
    group: str  # the section of --help
    metavar: str | None
    key: str  # the key in a batch line
    api_name: str  # the argument of the Gradio endpoint and the MCP tool
    is_stored: bool  # whether the mp4's settings tag records it

    @property
    def flag(self) -> str:
        return "PROMPT" if self.is_positional else f"--{self.key.replace('_', '-')}"

    @property
    def is_positional(self) -> bool:
        return self.name == "prompt"

    @property
    def max_items(self) -> MaxItems | None:
        return next((item for item in unwrap_annotation(self.annotation)[1] if isinstance(item, MaxItems)), None)

    @property
    def is_list(self) -> bool:
        return self.max_items is not None

    @property
    def value_type(self) -> Any:
        """The type without annotations and `| None`. For a list, the type of an item."""
        bare_type, _ = unwrap_annotation(self.annotation)
        return unwrap_annotation(get_args(bare_type)[0])[0] if self.is_list else bare_type

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.value_type) if get_origin(self.value_type) is Literal else ()

    @property
    def is_file(self) -> bool:
        return _is_path_type(self.value_type)

    @property
    def is_nested(self) -> bool:
        """Whether it is a list of dataclasses whose fields are options too, as a storyboard's shots are."""
        fields = dataclasses.fields(self.value_type) if dataclasses.is_dataclass(self.value_type) else ()
        return any("description" in field.metadata for field in fields)

    @property
    def item_fields(self) -> tuple[dataclasses.Field[Any], ...]:
        """For a list of dataclasses that is not nested, the fields of an item that users may set."""
        has_fields = dataclasses.is_dataclass(self.value_type) and not self.is_nested
        fields = dataclasses.fields(self.value_type) if has_fields else ()
        return tuple(field for field in fields if not field.metadata.get("is_internal"))

    @property
    def file_field(self) -> str | None:
        """For a list of dataclasses, the field of an item that is a file."""
        return next((field.name for field in self.item_fields if _is_path_type(field.type)), None)

    def list_files(self, request: Any) -> list[Path | str]:
        """Return the files that this option names in a validated request."""
        value = getattr(request, self.name)
        if self.is_nested:  # a path, until planning has read the file
            return (
                [file for item in value for file in list_input_files(item)]
                if isinstance(value, list | tuple)
                else [value]
            )
        if file_field := self.file_field:
            return [getattr(item, file_field) for item in value]
        return [value] if self.is_file and value is not None else []


def declare_option(
    default: Any,
    description: str,
    *,
    group: str = "inputs",
    metavar: str | None = None,
    key: str | None = None,
    api_name: str | None = None,
    is_stored: bool = True,
) -> Any:
    """Return the dataclass field of an option. `key` and `api_name` default to the field's name; see Option."""
    # pydantic copies "description" into the JSON schema.
    metadata = {"description": description, "group": group, "metavar": metavar, "is_stored": is_stored}
    return dataclasses.field(default=default, metadata=metadata | {"key": key, "api_name": api_name})


def get_options(request_type: Any) -> tuple[Option, ...]:
    def make_option(field: dataclasses.Field[Any]) -> Option:
        aliases = {"key": field.name, "api_name": field.name}
        keywords: dict[str, Any] = {name: value or aliases.get(name, value) for name, value in field.metadata.items()}
        return Option(field.name, field.type, field.default, **keywords)

    return tuple(map(make_option, dataclasses.fields(request_type)))


def list_input_files(request: Any) -> list[Path | str]:
    """Return every file that a validated request names. A LoRA's source is included even if it is a Hub id."""
    return [file for option in get_options(type(request)) for file in option.list_files(request)]


def replace_input_files(request: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a validated request with `convert` applied to each file that `list_input_files` returns."""
    values: dict[str, Any] = {}
    for option in get_options(type(request)):
        value = getattr(request, option.name)
        if option.is_nested:
            values[option.name] = tuple(replace_input_files(item, convert) for item in value)
        elif name := option.file_field:
            values[option.name] = tuple(
                dataclasses.replace(item, **{name: convert(getattr(item, name))}) for item in value
            )
        elif option.is_file and value is not None:
            values[option.name] = convert(value)
    return dataclasses.replace(request, **values)


def render_markdown_table(request_type: Any) -> str:
    """Return the reference table of a request's options, for the docs."""
    lines = ["| Python | Command line | Batch key | API | Meaning |", "|---|---|---|---|---|"]
    for option in get_options(request_type):
        argument = "\\|".join(option.choices) or option.metavar
        names = (option.name, " ".join(filter(None, [option.flag, argument])), option.key, option.api_name)
        description = option.description.replace("<", "`<").replace(">", ">`")
        lines.append(f"| {' | '.join(f'`{name}`' for name in names)} | {description} |")
    return "\n".join(lines)


def _is_path_type(annotation: Any) -> bool:
    return unwrap_annotation(annotation)[0] == unwrap_annotation(FilePath)[0]
