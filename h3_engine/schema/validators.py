"""Field types with their constraints, and the translation of pydantic's errors into one-sentence InputErrors.

Values come from API callers and from files, so they may be of any type. A validator function rejects a value by
raising a ValueError whose text continues the field's name, such as "is blank; describe the clip".
"""

import dataclasses
import numbers
import os
import reprlib
import types
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Union, get_args, get_origin

from pydantic import AfterValidator, ConfigDict, PlainValidator, StrictStr, TypeAdapter, ValidationError, with_config
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.utils.in_memory_inputs import TemporaryPath, is_in_memory_input, write_temporary_file

# A decorator for standard dataclasses. They are validated by `validate_value`, not by their constructor.
schema_config = with_config(ConfigDict(extra="forbid", revalidate_instances="always"))

# The text encoder replaces these with image features, and fails if their count does not match.
_RESERVED_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
_UNKNOWN_KEY_ERROR = "unexpected_keyword_argument"
_HINTS_BY_ERROR_TYPE = {
    "bool_type": "give true or false",
    "string_type": "give it as text",
    "tuple_type": "give a list",
    "dict_type": "give a table of keys and values",
    "missing": "add it",
}


@dataclass(frozen=True)
class Hint:
    """Annotation that reports any error of the annotated type as "NAME is VALUE; `text`."."""

    text: str

    def __get_pydantic_core_schema__(self, source_type: Any, handler: Any) -> CoreSchema:
        return core_schema.custom_error_schema(handler(source_type), "invalid_value", custom_error_message=self.text)


@dataclass(frozen=True)
class Range:
    """Annotation with the inclusive bounds of an int or a float. An int accepts 7.0, which JSON cannot tell from 7."""

    minimum: float
    maximum: float
    hint: str | None = None

    def __get_pydantic_core_schema__(self, number_type: Any, handler: Any) -> CoreSchema:
        is_integer = number_type is int
        noun, style = ("a whole number", "") if is_integer else ("a number", "g")
        hint = self.hint or f"give {noun} from {self.minimum:{style}} to {self.maximum:{style}}"

        def convert_number(value: Any) -> float:
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not is_number or not self.minimum <= value <= self.maximum or (is_integer and value % 1):
                raise PydanticCustomError("invalid_value", hint)
            return number_type(value)

        bounds = {"ge": self.minimum, "le": self.maximum}  # for the JSON schema
        return core_schema.no_info_before_validator_function(convert_number, handler(number_type) | bounds)


@dataclass(frozen=True)
class MaxItems:
    """Annotation that limits the length of a tuple before any item is validated."""

    count: int

    def check_length(self, items: Sequence[Any], name: str) -> None:
        if len(items) > self.count:
            raise InputError(f"There are {len(items)} {name}; keep at most {self.count}.", param=name)

    def __get_pydantic_core_schema__(self, source_type: Any, handler: Any) -> CoreSchema:
        def check_list(value: Any, info: core_schema.ValidationInfo) -> Any:
            if not isinstance(value, list | tuple):  # pydantic would accept a set, which has no order
                raise PydanticCustomError("invalid_value", "give a list")
            self.check_length(value, info.field_name or "items")
            return value

        return core_schema.with_info_before_validator_function(
            check_list, handler(source_type) | {"max_length": self.count}
        )


def _check_encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("contains characters that are not valid Unicode; send it as UTF-8") from None
    return text


def _check_prompt(prompt: str) -> str:
    if len(prompt) > limits.MAX_PROMPT_CHARACTERS:
        raise ValueError(f"has {len(prompt):,} characters; shorten it to {limits.MAX_PROMPT_CHARACTERS:,}")
    if not any(character.isprintable() and not character.isspace() for character in prompt):
        raise ValueError("is blank; describe the clip that you want")
    for token in _RESERVED_TOKENS:
        if token in prompt:
            raise ValueError(f"contains {token}, which is reserved; refer to an input by a label like <Picture 1>")
    return prompt


def convert_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise PydanticCustomError("invalid_value", "give the path of a file")
    return value if isinstance(value, TemporaryPath) else Path(value)


def _convert_input_file(value: object, info: core_schema.ValidationInfo) -> Path:
    if not is_in_memory_input(value):
        return convert_path(value)
    field_name = "An input" if info.field_name in (None, "path") else info.field_name
    return write_temporary_file(value, f"{field_name} (in memory)")


# Python callers may also pass what `is_in_memory_input` accepts. The other interfaces derive from the runtime type.
if TYPE_CHECKING:
    type FileSource = Path | str | Any
else:
    FileSource = Path | str

Text = Annotated[StrictStr, AfterValidator(_check_encodable)]
Prompt = Annotated[Text, AfterValidator(_check_prompt)]
OptionalPrompt = Annotated[Text, AfterValidator(lambda text: text and _check_prompt(text))]
FilePath = Annotated[FileSource, PlainValidator(_convert_input_file, json_schema_input_type=str)]  # validated: a Path
_PATH_VALIDATOR = PlainValidator(convert_path)
LoraScale = Annotated[float, Range(-limits.MAX_LORA_SCALE, limits.MAX_LORA_SCALE)]


def validate_value(annotation: Any, value: object, name: str = "") -> Any:
    """Return `value` converted to the type `annotation`, or raise InputError for its first error.

    `name` is what the message calls `value`. Without it, the fields of a dataclass go by their own names.
    """
    try:
        return _get_adapter(annotation).validate_python(value)
    except ValidationError as error:
        # An unknown key comes first: a misspelled key also makes the intended one missing.
        details = min(error.errors(), key=lambda details: details["type"] != _UNKNOWN_KEY_ERROR)
        raise _translate_error(details, annotation, name) from None


def validate_number(name: str, value: object, minimum: float, maximum: float) -> float:
    return validate_value(Annotated[float, Range(minimum, maximum)], value, name)


def validate_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    return validate_value(Annotated[int, Range(minimum, maximum)], value, name)


def validate_text(name: str, value: object) -> str:
    return validate_value(Text, value, name)


def validate_path(name: str, value: object) -> Path:
    return validate_value(Annotated[Path, _PATH_VALIDATOR], value, name)


def validate_prompt(value: object, name: str = "prompt") -> str:
    return validate_value(Prompt, value, name)


def validate_lora_scale(value: object, name: str = "A LoRA's scale") -> float:
    return validate_value(LoraScale, value, name)


def make_value_error(name: str, value: object, hint: str, param: str | None = None) -> InputError:
    """Return the error "`name` is `value`; `hint`.", with a long value abbreviated."""
    text = "far too large" if isinstance(value, int) and value.bit_length() > 128 else reprlib.repr(value)
    return InputError(f"{name} is {'missing' if value is None else text}; {hint}.", code="invalid_value", param=param)


def make_unknown_key_error(key: object, known_keys: Sequence[str], name: str = "") -> InputError:
    subject = f"The key {str(key)[:40]!r}" + (f" of {name}" if name else "")
    return InputError(f"{subject} is unknown; use {', '.join(known_keys)}.", code="unknown_key")


def make_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise InputError(f"The key {key[:40]!r} appears twice; give it once, with a list for several files.")
        values[key] = value
    return values


def unwrap_annotation(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Strip `Annotated` and `| None` from a type. Return the bare type and the annotations' metadata."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        bare_type, metadata = unwrap_annotation(arguments[0])
        return bare_type, (*metadata, *arguments[1:])
    if origin in (Union, types.UnionType) and arguments[1:] == (type(None),):
        return unwrap_annotation(arguments[0])
    return annotation, ()


@lru_cache(maxsize=256)
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _translate_error(details: ErrorDetails, annotation: Any, root_name: str) -> InputError:
    location = details["loc"]
    error_type = details["type"]
    context = details.get("ctx", {})
    name, _ = _resolve_location(annotation, location, root_name)
    if error_type == _UNKNOWN_KEY_ERROR:
        parent_name, parent_type = _resolve_location(annotation, location[:-1], root_name)
        known_keys = [field.name for field in dataclasses.fields(parent_type)]
        error = make_unknown_key_error(location[-1], known_keys, parent_name)
    elif error_type == "value_error":
        cause = context["error"]
        error = cause if isinstance(cause, InputError) else InputError(f"{name} {cause}.", code="invalid_value")
    else:
        hint = _HINTS_BY_ERROR_TYPE.get(error_type, details["msg"])
        if error_type == "literal_error":
            hint = "choose " + context["expected"].replace("'", "")
        elif error_type == "dataclass_type":
            hint = f"use a table of keys and values, or in Python {context['class_name']} objects"
        error = make_value_error(name, None if error_type == "missing" else details["input"], hint)
    error.param = str(location[0]) if location else root_name or None
    return error


def _resolve_location(annotation: Any, location: Sequence[int | str], name: str) -> tuple[str, Any]:
    """Return the name that messages use for a pydantic error location, and the type at that location.

    ("references", 1) is "reference 2", and ("sampling", "steps") is "sampling.steps". A dataclass field overrides
    this with the metadata key "error_name", in which {} stands for the name of its parent, and a class with
    an attribute of that name.
    """
    current_type, _ = unwrap_annotation(annotation)
    for key in location:
        fields = getattr(current_type, "__dataclass_fields__", {})
        item_types = [argument for argument in get_args(current_type) if argument is not Ellipsis]
        if isinstance(key, int):
            name = f"{name.removesuffix('s').replace('_', ' ')} {key + 1}"
        elif key in fields and "error_name" in fields[key].metadata:
            name = fields[key].metadata["error_name"].format(name)
        else:
            name = f"{name}.{key}" if name else key
        current_type, _ = unwrap_annotation(fields[key].type if key in fields else (item_types or [None])[-1])
        name = getattr(current_type, "error_name", name)
    return name, current_type
