"""Converts the form that the browser sends to a request, and assigns each error to a control.

A form has an `id` and the value of every control that is shown. Each row of a list has the same shape. A control's id
is "FORM_OR_ROW_ID-NAME".
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from h3_engine.errors import H3Error, InputError
from h3_engine.lora.sources import from_hub_id
from h3_engine.media.probe import probe_keyframe, probe_media
from h3_engine.schema.request import Request, StreamRequest
from h3_engine.schema.validators import validate_value
from h3_engine.utils.paths import get_display_name
from h3_studio.api.gradio_schema import CLIP_API, STREAM_API
from h3_studio.api.uploads import make_file_data
from h3_studio.service.storage import FileStore
from h3_studio.ui.controls import CONTROLS, Control, Controls, Tab
from h3_studio.ui.messages import reword_message

Form = Mapping[str, Any]

PLACEHOLDER_PROMPT = "A clip."
NO_CONTROL_ID = ""
_KEYFRAME_FIELDS = ("first_frame", "last_frame", "keyframes")
_CONTROL_BY_FIELD = {"extend": "video", "source": "video", "retake": "retake_start", "new_sound": "action"}
# A comma is a decimal point unless it may separate thousands.
_NUMBER_PATTERN = re.compile(r"[-+]?(\d{1,30}|\d{0,30}\.\d{1,30}|\d{1,30}\.|\d{0,30},\d{1,2})")


class FormError(H3Error):
    def __init__(self, errors: dict[str, str]) -> None:
        super().__init__(next(iter(errors.values())))
        self.errors = errors  # by control id


class FormParser:
    """Parses one form. With `allow_blank_prompts`, the other controls can be checked before a prompt is written."""

    def __init__(self, tab: Tab, form: Form, file_store: FileStore, allow_blank_prompts: bool = False) -> None:
        self.tab, self.form = tab, form
        self._file_store, self._allow_blank_prompts = file_store, allow_blank_prompts
        self._errors: dict[str, str] = {}
        self.control_ids_by_file_name: dict[str, str] = {}

    def parse_request(self, embed_prompt: bool = False) -> Request | StreamRequest:
        """Return the validated request. Raise FormError with every invalid control."""
        arguments = self._parse_values(CONTROLS[self.tab], self.form)
        if self.tab == "storyboard" and not arguments.get("storyboard"):
            self._errors[_get_control_id(self.form, "storyboard")] = "The storyboard has no shots; add one."
        if self._errors:
            raise FormError(self._errors)
        api = STREAM_API if self.tab == "stream" else CLIP_API
        if "embed_prompt" in api.options:
            arguments["embed_prompt"] = embed_prompt
        with self.assign_errors():
            return api.parse_request(_apply_action(arguments) if self.tab == "clip" else arguments)

    @contextmanager
    def assign_errors(self) -> Iterator[None]:
        """Raise an error about the request as a FormError at the control that it concerns."""
        try:
            yield
        except H3Error as error:
            control_id = self._find_control_id(error) if isinstance(error, InputError) else NO_CONTROL_ID
            raise FormError({control_id: reword_message(str(error), self.control_ids_by_file_name)}) from None

    def _parse_values(self, controls: Controls, values: Form, list_name: str = "") -> dict[str, Any]:
        arguments = {}
        for name, control in controls.items():
            if name in values:
                control_id = _get_control_id(values, name)
                try:
                    arguments[name] = self._parse_value(control, values[name], control_id, list_name)
                except InputError as error:
                    self._errors[control_id] = reword_message(str(error), self.control_ids_by_file_name)
        return arguments

    def _parse_value(self, control: Control, value: Any, control_id: str, list_name: str) -> Any:
        if control.kind == "list":
            rows = [self._parse_values(control.items, row, control.name) for row in value]
            return [row.get("prompt") for row in rows] if control.items.keys() == {"prompt"} else rows
        if control.kind == "seeds":
            return [parse_number(text) for text in value]
        if control.kind == "file":
            is_keyframe = control.field_name in _KEYFRAME_FIELDS or list_name in _KEYFRAME_FIELDS
            return self._parse_file(control, value, control_id, is_keyframe)
        if control.kind in ("boolean", "choice"):
            return value
        label = control.label.partition(" (")[0]
        if not value.strip():
            if not control.is_required:
                return None
            if control.kind == "number":
                raise InputError(f"{label} is empty; enter a number.")
            if self._allow_blank_prompts:
                return PLACEHOLDER_PROMPT
        return validate_value(control.annotation, parse_number(value) if control.kind == "number" else value, label)

    def _parse_file(self, control: Control, value: Any, control_id: str, is_keyframe: bool) -> Any:
        is_lora = control.field_name == "source"
        if is_lora and isinstance(value, str):
            if not (hub_id := value.strip()):
                raise InputError("The Hub id is empty; enter it as OWNER/REPO, or remove this LoRA.")
            from_hub_id(hub_id)  # checks the syntax
            self.control_ids_by_file_name[hub_id] = control_id
            return hub_id
        if value is None:
            if control.is_required:
                raise InputError(f"{control.label} is missing; add the one to work on.")
            return None
        if value.get("isUploading"):
            raise InputError(f"{value['name']} is still uploading.")
        if "path" not in value:
            raise InputError(value.get("error") or f"Add {value.get('name') or 'this file'} again, or remove it.")
        path = self._file_store.resolve_upload(value["path"])
        self.control_ids_by_file_name[get_display_name(path)] = control_id
        if is_keyframe:
            _check_keyframe(path)
        elif not is_lora:
            probe_media(path)
        return make_file_data(path)

    def _find_control_id(self, error: InputError) -> str:
        """Planning names a file, a list's row or a field in its message, and only sometimes sets `param`."""
        message = str(error)
        for file_name in sorted(self.control_ids_by_file_name, key=len, reverse=True):  # one may contain another
            if file_name in message:
                return self.control_ids_by_file_name[file_name]
        if match := re.match(r"Shot (\d+): ", message):
            shot = self.form["storyboard"][int(match[1]) - 1]
            shot_controls = CONTROLS[self.tab]["storyboard"].items
            return _find_named_control(message, None, shot, shot_controls) or _get_control_id(shot, "prompt")
        return _find_named_control(message, error.param, self.form, CONTROLS[self.tab]) or NO_CONTROL_ID


def _find_named_control(message: str, param: str | None, values: Form, controls: Controls) -> str | None:
    """Return the control id of the row that `message` names, else of `param`, else of the first field that it names."""
    if match := re.search(r"(keyframe|prompt change) (\d+)", message):
        rows = values["keyframes" if match[1] == "keyframe" else "prompt_changes"]
        return _get_control_id(rows[int(match[2]) - 1], "seconds")
    names_by_field = {control.field_name: name for name, control in controls.items()} | _CONTROL_BY_FIELD
    for word in filter(None, [param, *re.findall(r"\w+", message)]):
        if word in names_by_field and names_by_field[word] in values:
            return _get_control_id(values, names_by_field[word])
    return None


def parse_number(text: str) -> int | float | str:
    """Return any text that is not a number unchanged, for validation to reject."""
    if not _NUMBER_PATTERN.fullmatch(text := text.strip()):
        return text
    return int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))


def _get_control_id(values: Form, name: str) -> str:
    return f"{values['id']}-{name}"


def _check_keyframe(path: Path) -> None:
    try:
        probe_keyframe(path)
    except InputError as error:
        if "MP4" not in str(error):
            raise
        raise InputError(f"{get_display_name(path)} is not an image; use a JPEG, PNG, WebP or HEIC file.") from None


def _apply_action(arguments: dict[str, Any]) -> dict[str, Any]:
    """Replace the page's task, video and times with the API's arguments."""
    action, video, start, end = (
        arguments.pop(name, None) for name in ("action", "video", "retake_start", "retake_end")
    )
    if action == "new":
        return arguments
    if video is None:
        raise InputError("The video is missing; add the one to work on.", param="source")
    if action == "extend":
        return arguments | {"extend": video}
    if action == "retake" and (start, end, arguments.get("mask")) == (None, None, None):
        raise InputError("Retake needs the part to generate again; give its times, or paint a region.", param="retake")
    if start is not None and end is None and (end := probe_media(Path(video["path"])).duration) is None:
        raise InputError("The video does not state how long it is; give the time to end at.", param="retake_end")
    time_range = None if end is None else [start or 0, end]
    flags = {name: action == name for name in ("new_sound", "upscale")}
    return arguments | flags | {"source": video, "retake": time_range}
