import pytest

from h3_engine.geometry import FPS
from h3_engine.media.mp4_metadata import FILE_PLACEHOLDER, read_settings
from h3_engine.schema.constraints import get_frame_count
from h3_engine.schema.options import get_options
from h3_engine.schema.request import Request, Shot, StreamRequest
from h3_studio.service.storage import FileStore
from h3_studio.ui.controls import CONTROLS
from h3_studio.ui.forms import FormError, FormParser, parse_number
from h3_studio.ui.messages import reword_message
from h3_studio.ui.restore import restore_settings, restore_storyboard
from tests.support.cache import REPO_ROOT


@pytest.fixture
def parse_form(tmp_path):
    def parse_form(tab="clip", **values):
        form = {"id": tab, "action": "new", "prompt": "A fox."} | values
        return FormParser(tab, form, FileStore(tmp_path, 60, 2**20)).parse_request()

    return parse_form


def get_errors(parse_form, **values):
    with pytest.raises(FormError) as exc_info:
        parse_form(**values)
    return exc_info.value.errors


def test_every_option_has_a_control():
    indirect_names = {"extend", "source", "retake", "new_sound", "embed_prompt"}
    for request_type, tabs in ((Request, ["clip", "storyboard"]), (StreamRequest, ["stream"])):
        field_names = {control.field_name for tab in tabs for control in CONTROLS[tab].values()}
        assert {option.name for option in get_options(request_type)} - indirect_names <= field_names


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0,5", 0.5), (" .5 ", 0.5), ("-6", -6), (str(2**60 + 1), 2**60 + 1), ("1,000", "1,000"), ("1e3", "1e3")],
)
def test_number_is_parsed_as_typed(text, expected):
    assert parse_number(text) == expected


def test_every_invalid_control_gets_its_error(parse_form):
    loras = [{"id": "a", "source": "owner/repo", "scale": ""}, {"id": "b", "source": "owner/repo", "scale": "99"}]
    assert get_errors(parse_form, duration="0", steps="many", loras=loras) == {
        "clip-duration": "Length is 0; give a number of seconds from 2 to 300.",
        "clip-steps": "Steps is 'many'; give a whole number from 1 to 100.",
        "a-scale": "Strength is empty; enter a number.",
        "b-scale": "Strength is 99; give a number from -20 to 20.",
    }


@pytest.mark.parametrize(("text", "expected"), [("0", 0), ("", None)])
def test_audio_strength_is_restored_and_parsed(parse_form, text, expected):
    lora = {"name": "owner/repo", "scale": 0.8, "audio_scale": expected}
    (row,) = restore_settings({"prompt": "A fox.", "duration": 5.0, "loras": [lora]})[1]["loras"]
    assert row.get("audio_scale", "") == text
    (parsed,) = parse_form(loras=[row | {"id": "a", "audio_scale": text}]).loras
    assert (parsed.scale, parsed.audio_scale) == (0.8, expected)


def test_error_in_shot_is_assigned_to_its_control(parse_form):
    shots = [{"id": "a", "prompt": "A fox.", "seed": "1", "transition": "continue"}]
    assert get_errors(parse_form, tab="storyboard", storyboard=shots).keys() == {"a-transition"}


@pytest.mark.parametrize(
    ("fields", "action"),
    [({"extend": FILE_PLACEHOLDER}, "extend"), ({"source": FILE_PLACEHOLDER, "strength": 0.5}, "restyle")],
)
def test_restored_edit_is_refused_without_its_video(parse_form, fields, action):
    _, values = restore_settings({"prompt": "A fox.", "duration": 5.0, **fields})
    assert values["action"] == action
    assert get_errors(parse_form, **values) == {"clip-video": "Add this file again, or remove it."}
    assert get_errors(parse_form, **values | {"video": None}).keys() == {"clip-video"}


@pytest.mark.parametrize("frame_count", range(56, 363, 17))
def test_restored_duration_gives_same_frame_count(parse_form, frame_count):
    _, values = restore_settings({"prompt": "A fox.", "duration": frame_count / FPS})
    assert get_frame_count(parse_form(**values)) == frame_count


@pytest.mark.parametrize(("version", "expected_tab"), [(1, "clip"), (2, "clip"), (3, "stream")])
def test_released_settings_are_restored(version, expected_tab):
    settings = read_settings(REPO_ROOT / f"tests/data/release_0_1/settings_v{version}.mp4")
    tab, values = restore_settings(settings)
    assert (tab, values["prompt"], values["seed"]) == (expected_tab, settings["prompt"], str(settings["seed"]))
    assert [row["source"] for row in values["loras"]] == [
        lora["name"] if "/" in lora["name"] else {"name": lora["name"]} for lora in settings["loras"]
    ]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "first_frame and keyframe 1 fall on the same frame.",
            "The image to animate and keyframe 1 fall on the same frame.",
        ),
        ("my canvas.png is cropped to the canvas.", "my canvas.png is cropped to the size."),
        ("canvas is 'duration'; see --music.", "Size is 'duration'; see Music."),
    ],
)
def test_message_uses_page_labels_and_keeps_user_text(message, expected):
    assert reword_message(message, ["my canvas.png"]) == expected


def test_opened_storyboard_has_the_seeds_that_planning_uses():
    request = Request(seed=4, storyboard=(Shot("A."), Shot("A."), Shot("B.", seed=2**64 - 1)))
    assert [shot["seed"] for shot in restore_storyboard(request)["storyboard"]] == ["4", "5", str(2**64 - 1)]
