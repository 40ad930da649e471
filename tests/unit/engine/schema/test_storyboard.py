import json
import zipfile
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from h3_engine.errors import InputError
from h3_engine.schema.constraints import validate_request
from h3_engine.schema.options import list_input_files
from h3_engine.schema.request import Keyframe, Lora, Reference, Request, Shot
from h3_engine.schema.serialization import load_storyboard_field, parse_request, read_storyboard
from h3_engine.schema.shots import get_shot_requests
from h3_engine.schema.storyboard_file import save_storyboard

TOML = """
ref = ["face.png"]
canvas = "9:16"

[[shots]]
prompt = "Un café."
first-frame = "a.png"

[[shots]]
prompt = "B."
duration = 3
transition = "continue"
keyframe = [{seconds = 1, path = "b.png"}]
"""
SHOTS = [Shot("A."), Shot("B.", 3, transition="continue")]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_toml_paths_start_at_the_file(tmp_path, encoding, newline):
    (tmp_path / "film.toml").write_text(TOML, encoding, newline=newline)
    assert read_storyboard(tmp_path / "film.toml") == Request(
        references=(Reference(tmp_path / "face.png"),),
        canvas="9:16",
        storyboard=(
            Shot("Un café.", first_frame=tmp_path / "a.png"),
            Shot("B.", 3, transition="continue", keyframes=(Keyframe(1, tmp_path / "b.png"),)),
        ),
    )


def test_request_overrides_file_and_appends_to_its_lists(tmp_path):
    (tmp_path / "film.toml").write_text(TOML)
    request = parse_request({"storyboard": "film.toml", "canvas": "64x64", "ref": "x.png"}, tmp_path)
    assert request.canvas == "64x64"
    assert [path.name for path in list_input_files(request)] == ["face.png", "x.png", "a.png", "b.png"]
    python_request = Request(storyboard=tmp_path / "film.toml", canvas="64x64", references=[tmp_path / "x.png"])
    assert load_storyboard_field(python_request) == request


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[shots]\n", "not valid TOML.*line 1"),
        ('{"shots": [}', "not valid JSON.*line 1"),
        ('prompt = "A."', "has no shots"),
        ('{"shots": [{"prompt": "A."}], "musik": 1}', "'musik' is unknown"),
        ('{"shots": [{"prompt": "A."}, {"promt": "B."}]}', "^Shot 2: The key 'promt' is unknown"),
        ('[[shots]]\nprompt = "A."\nmusic = "a.wav"', "^Shot 1: music cannot be set for one shot.*before the shots"),
        ('{"shots": [{"seed": 1}]}', "^Shot 1: prompt is missing"),
        ('{"shots": [{"prompt": "A.", "transition": "fade"}]}', "^Shot 1: transition is 'fade'; choose cut or"),
    ],
)
def test_invalid_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "film.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_storyboard(tmp_path / "film.txt")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"storyboard": "film.toml"}, "give a list"),
        ({"storyboard": ["A."]}, "^Shot 1: The shot is 'A.'"),
        ({"storyboard": SHOTS[::-1]}, "^Shot 1: transition is continue"),
        ({"storyboard": [SHOTS[0], replace(SHOTS[1], first_frame="a.png")]}, "^Shot 2: a continuation starts"),
        ({"storyboard": [Shot("A.", 1)]}, "^Shot 1: duration is 1"),
        ({"storyboard": [Shot("A.", 200)] * 2}, "last 400.0 s"),
        ({"storyboard": [Shot("A.")] * 65}, "There are 65 shots"),
        ({"storyboard": [Shot("A.", canvas="64x64")], "canvas": "96x64"}, "^Shot 1: canvas"),
        ({"storyboard": [Shot("A.", references=["a.png"] * 7)], "references": ["a.png"] * 7}, "14 references"),
        ({"storyboard": [Shot("A.", soundtrack="a.wav")], "soundtrack": "b.wav"}, "so does the film"),
        ({"storyboard": SHOTS, "output_duration": 5}, "last shot starts at 5.00 s"),
        ({"storyboard": SHOTS, "variations": 2}, "cannot be used together"),
        ({"storyboard": SHOTS, "first_frame": "a.png"}, "each shot has its own"),
        ({"prompt": "A.", "music_gain": -3}, "no effect without music"),
        ({"prompt": "A.", "soundtrack_start": 3}, "no effect without soundtrack"),
        ({"prompt": "A.", "source": "a.mp4", "new_sound": True, "keep_sound": True}, "remove keep_sound"),
        ({"prompt": "A.", "output_size": "1921x1080"}, "even sides"),
        ({}, "prompt is blank"),
    ],
)
def test_invalid_request_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        validate_request(Request(**fields))


def test_shots_inherit_shared_fields():
    shots = [*SHOTS, Shot("A.", steps=2, loras=[Lora("b/b")]), Shot("D.", seed=9)]
    request = validate_request(Request("Ana.", seed=4, steps=8, loras=[Lora("a/a")], music="m.wav", storyboard=shots))
    assert [
        (each.prompt, each.seed, each.steps, len(each.loras), each.output_duration, each.music)
        for each in get_shot_requests(request)
    ] == [
        ("Ana.\nA.", 4, 8, 1, 5, None),
        ("Ana.\nB.", 4, 8, 1, 8, None),
        ("Ana.\nA.", 5, 2, 2, 5, None),
        ("Ana.\nD.", 9, 8, 1, 5, None),
    ]
    assert validate_request(Request(**json.loads(json.dumps(asdict(request), default=str)))) == request


@pytest.mark.parametrize("is_upload", [False, True])
def test_saved_archive_opens_with_its_files(tmp_path, is_upload):
    paths = [tmp_path / name for name in ("a/face.png", "b/face.png", "a/style.safetensors", "a/storyboard.json")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(path))
    shots = [Shot("Un café.", seed=0, takes=[0, 8], keyframes=[Keyframe(1, paths[1])], last_frame=paths[0]), SHOTS[1]]
    loras = [Lora(paths[2], 0.5), Lora("owner/repo", audio_scale=0)]
    request = validate_request(Request(references=[paths[0]], loras=loras, music=paths[3], storyboard=shots))
    save_storyboard(request, tmp_path / "saved" / "film.zip")

    opened = read_storyboard(tmp_path / "saved" / "film.zip", is_upload=is_upload)
    files = [path for path in list_input_files(opened) if path != "owner/repo"]
    assert [Path(path.read_text()) for path in files] == [paths[index] for index in (0, 2, 3, 0, 1)]
    assert all((path.parent == tmp_path / "saved") == is_upload for path in files)
    assert opened.loras[1] == Lora("owner/repo", from_visitor=is_upload, audio_scale=0)
    assert (opened.loras[0].scale, opened.storyboard[0].takes, opened.storyboard[1]) == (0.5, (0, 8), SHOTS[1])


def test_upload_cannot_name_a_file_outside_its_archive(tmp_path):
    (private := tmp_path / "private.png").write_text("private")
    (archive_path := tmp_path / "upload" / "film.zip").parent.mkdir()
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.writestr("storyboard.json", json.dumps({"shots": [{"prompt": "A.", "first_frame": "../private.png"}]}))
        archive.writestr("../private.png", "replaced")
    with pytest.raises(InputError, match="upload a zip archive that has this file"):
        read_storyboard(archive_path, is_upload=True)
    assert private.read_text() == "private"


def test_truncated_archive_is_reported(tmp_path):
    save_storyboard(validate_request(Request(storyboard=SHOTS)), path := tmp_path / "film.zip")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged"):
        read_storyboard(path)
