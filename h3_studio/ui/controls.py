"""The controls of each tab, derived from the request schema. The browser renders them, and `forms` parses them."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, replace
from typing import Any, Literal

from h3_engine import limits
from h3_engine.schema.options import Option, get_options
from h3_engine.schema.request import DEFAULT_SECONDS, Request, StreamRequest
from h3_engine.schema.validators import Prompt, unwrap_annotation
from h3_studio.api.gradio_schema import get_item_keys

Tab = Literal["clip", "storyboard", "stream"]
Kind = Literal["text", "prompt", "number", "boolean", "choice", "file", "list", "seeds"]

ACTION_LABELS = {
    "new": "New clip",
    "extend": "Extend",
    "retake": "Retake",
    "restyle": "Restyle",
    "new_sound": "New sound",
    "upscale": "Upscale",
}
# By field name. Any other field is labeled with its name.
LABELS = {
    "first_frame": "Image to animate",
    "last_frame": "Last frame",
    "window_prompts": "Later prompts",
    "prompt_changes": "Later prompts",
    "canvas": "Size",
    "duration": "Length",
    "preset": "Speed",
    "ref_size": "Reference size",
    "loras": "LoRAs",
    "mask": "Region",
    "music_gain": "Music gain (dB)",
    "music_start": "Music from (s)",
    "soundtrack_start": "Soundtrack from (s)",
    "keep_sound": "Keep the sound",
    "output_size": "Exact size",
    "output_duration": "Exact length (s)",
    "upscale": "Upscale to twice the size",
    "opening": "Opening clip",
    "chunk": "Chunk (latents)",
    "window": "Window (chunks)",
    "storyboard": "Shots",
    "transition": "Starts with",
    "path": "File",
    "source": "LoRA",
    "seconds": "At (s)",
    "start": "Start (s)",
    "scale": "Strength",
    "audio_scale": "Audio strength",
}
_HINTS = {
    "first_frame": "The clip starts on it.",
    "last_frame": "The clip ends on it.",
    "references": "Up to {image} images, {video} videos and {audio} sounds. The prompt uses their labels.".format(
        **limits.MAX_REFERENCES_BY_KIND
    ),
    "music": "Mixed under the generated sound, and lowered while someone speaks.",
    "soundtrack": "Replaces the generated sound. The picture follows it, lips included.",
    "mask": "Paint on the frame, or add an image that is white where the video changes.",
    "opening": "The stream continues from this video's end.",
    "match_moments": "Pulls colors back to the first chunk's.",
    "step_cache": "Skips some steps of Quality.",
}
_PLACEHOLDERS = {"seed": "Random", "output_size": "WxH", "output_duration": "As generated", "audio_scale": "Same"}
_CHOICE_LABELS = {
    None: "Auto",
    True: "On",
    False: "Off",
    "match": "Match the clip",
    "cut": "A cut",
    "continue": "The shot before",
}
_REQUIRED_NUMBERS = ("duration", "scale", "seconds", "strength", "music_gain")
# The page sets these through other controls.
_INDIRECT_FIELDS = ("extend", "source", "retake", "new_sound", "embed_prompt")
_CLIP_ONLY_FIELDS = (
    *("first_frame", "last_frame", "keyframes", "window_prompts", "variations", "duration", "seed", "upscale"),
    *("mask", "strength", "keep_sound"),
)


@dataclass(frozen=True)
class Control:
    """One value of a form. A number is held as the text that the user typed."""

    name: str  # its key in the form, and in the API's arguments
    field_name: str  # its name in the request
    label: str
    kind: Kind
    default: Any = None
    annotation: Any = None  # validates a number or a text
    is_required: bool = False
    placeholder: str = ""
    hint: str = ""
    input_mode: str = "text"  # selects a phone's keyboard
    choices: tuple[tuple[Any, str], ...] = ()  # (value, label)
    items: Mapping[str, "Control"] = field(default_factory=dict)  # of a list, the controls of one row


Controls = Mapping[str, Control]


def serialize_controls(controls: Controls) -> dict[str, Any]:
    return {
        name: vars(control) | {"annotation": None, "items": serialize_controls(control.items)}
        for name, control in controls.items()
    }


def _make_control(name: str, field_name: str, annotation: Any, default: Any) -> Control:
    # An Option derives the kind of a value from its annotation.
    option = replace(get_options(Request)[0], annotation=annotation)
    label = LABELS.get(field_name, field_name.replace("_", " ").capitalize())
    control = Control(
        name, field_name, label, kind="text", default="", annotation=annotation, hint=_HINTS.get(field_name, "")
    )
    if option.is_list:
        if option.value_type is int:
            return replace(control, kind="seeds", default=[])
        return replace(control, kind="list", default=[], items=_make_row_controls(option))
    if option.is_file or field_name == "source":  # a LoRA's source is a file or a Hub id
        return replace(control, kind="file", default=None, is_required=default is MISSING)
    if option.value_type is bool and default is not None:
        return replace(control, kind="boolean", default=default)
    values = (True, False) if option.value_type is bool else option.choices
    if values:
        all_values: tuple[Any, ...] = (None, *values) if default is None else values
        choices = tuple((value, _CHOICE_LABELS.get(value) or str(value).capitalize()) for value in all_values)
        return replace(control, kind="choice", default=default, choices=choices)
    if field_name == "prompt":
        return replace(control, kind="prompt", annotation=Prompt, is_required=True)
    default_text = "" if default in (None, MISSING) else f"{default:g}"
    control = replace(control, placeholder=_PLACEHOLDERS.get(field_name, default_text or "Auto"))
    if option.value_type not in (int, float):
        return control
    is_signed = any(getattr(item, "minimum", 0) < 0 for item in unwrap_annotation(annotation)[1])
    control = replace(control, kind="number", input_mode="text" if is_signed else "decimal")
    if field_name in _REQUIRED_NUMBERS:
        return replace(control, default=default_text, placeholder="", is_required=True)
    return control


def _make_row_controls(option: Option) -> Controls:
    if option.is_nested:
        shot_options = [each for each in get_options(option.value_type) if each.name != "canvas"]
        controls = {
            each.name: _make_control(each.name, each.name, each.annotation, each.default) for each in shot_options
        }
        return _override_controls(
            controls,
            prompt={"placeholder": "What is seen and heard in this shot?"},
            duration={"label": "Length (s)", "default": f"{DEFAULT_SECONDS:g}"},
            seed={"is_required": True, "placeholder": ""},
        )
    if not option.item_fields:
        return {"prompt": _make_control("prompt", "prompt", Prompt, MISSING)}
    keys = {field_name: key for key, field_name in get_item_keys(option).items()}
    controls = {
        keys[each.name]: _make_control(keys[each.name], each.name, each.type, each.default)
        for each in option.item_fields
    }
    return controls


def _make_controls(request_type: type, excluded_fields: Iterable[str]) -> dict[str, Control]:
    return {
        option.api_name: _make_control(option.api_name, option.name, option.annotation, option.default)
        for option in get_options(request_type)
        if option.name not in (*_INDIRECT_FIELDS, *excluded_fields)
    }


def _override_controls(controls: Controls, **overrides: dict[str, Any]) -> Controls:
    return {name: replace(control, **overrides.get(name, {})) for name, control in controls.items()}


def _make_clip_controls() -> Controls:
    storyboard_controls = _make_controls(Request, ())["storyboard"].items
    time_control = replace(storyboard_controls["keyframes"].items["seconds"], is_required=False)
    page_controls = [
        Control("action", "action", "Task", "choice", "new", choices=tuple(ACTION_LABELS.items())),
        Control("video", "video", "Video", "file", is_required=True, hint="Any video, or a result from the gallery."),
        replace(time_control, name="retake_start", field_name="retake_start", label="From (s)", placeholder="Start"),
        replace(time_control, name="retake_end", field_name="retake_end", label="To (s)", placeholder="End"),
    ]
    return _override_controls(
        {control.name: control for control in page_controls} | _make_controls(Request, ["storyboard"]),
        duration={"annotation": storyboard_controls["duration"].annotation},
        strength={"default": "0.8"},
    )


CONTROLS: dict[Tab, Controls] = {
    "clip": _make_clip_controls(),
    "storyboard": _override_controls(
        _make_controls(Request, _CLIP_ONLY_FIELDS),
        prompt={"label": "In every shot", "is_required": False, "placeholder": "Optional: the style, or who appears."},
    ),
    "stream": _override_controls(
        _make_controls(StreamRequest, ()),
        prompt={"placeholder": "What is seen and heard? It plays as it is made, and you can change it meanwhile."},
    ),
}
