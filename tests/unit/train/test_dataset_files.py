from dataclasses import replace

import pytest

from h3_engine.errors import InputError
from h3_train.config import get_default_config
from h3_train.dataset_files import find_dataset_files


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8", newline="")


def read_captions(directory, trigger=None, objective="flow"):
    files, unused = find_dataset_files(directory, get_default_config(objective))
    return {file.name: file.read_caption(trigger) for file in files}, unused


@pytest.mark.parametrize(
    ("media_name", "caption_name", "text"),
    [
        ("img/10_fox/a.JPG", "img/10_fox/a.txt", "A fox, red."),
        ("a.b.png", "a.b.caption", "A fox, red."),
        ("a.mp4", "a.mp4.txt", "A fox, red."),
        ("videos/a.mov", "captions/a.txt", "A fox, red."),
        ("videos/a.mp4", "metadata.csv", '\ufeffvideo,prompt\r\nvideos\\a.mp4,"A fox, red."\r\n'),
        ("train/a.webp", "train/metadata.jsonl", '{"file_name": "./a.webp", "text": "A fox, red."}\n\n'),
    ],
)
def test_caption_is_found_in_each_layout(media_name, caption_name, text, tmp_path):
    write_files(tmp_path, {media_name: "", caption_name: text})
    assert read_captions(tmp_path) == ({media_name: "A fox, red."}, [])


def test_trigger_is_in_every_caption_once(tmp_path):
    captions = {"a.txt": "A sks dog.", "b.txt": "Tasks.", "c.txt": "A [trigger] cat.", "d.txt": "\n"}
    write_files(tmp_path, captions | {f"{stem}.png": "" for stem in "abcde"})
    assert list(read_captions(tmp_path, "sks")[0].values()) == ["A sks dog.", "sks, Tasks.", "A sks cat.", "sks", "sks"]


def test_caption_in_another_directory_must_be_unambiguous(tmp_path):
    write_files(tmp_path, {"cats/1.png": "", "dogs/1.png": "", "captions/1.txt": "A cat."})
    with pytest.raises(InputError, match=r"1\.png has no caption"):
        read_captions(tmp_path)


def test_unused_files_are_named_and_runs_are_skipped(tmp_path):
    unused = ["a-masklabel.png", "cache/a.npz", "masks/a.png", "notes.txt"]
    skipped = ["run/run.json", "run/losses.jsonl", "run/samples/1.mp4", ".cache/b.png"]
    write_files(tmp_path, dict.fromkeys(["a.png", *unused, *skipped], "") | {"metadata.csv": "image,text\nz.png,Z."})
    (tmp_path / "cache" / "cycle").symlink_to(tmp_path)
    assert read_captions(tmp_path, "sks") == ({"a.png": "sks"}, [*unused, "z.png"])
    assert "a.png" in read_captions(tmp_path, "sks", "diffusion-forcing")[1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("metadata.csv", "a,b\n1,2", "Row 1 of metadata.csv has none of"), ("metadata.jsonl", "{", "cannot be parsed")],
)
def test_invalid_table_is_rejected(name, text, message, tmp_path):
    write_files(tmp_path, {name: text})
    with pytest.raises(InputError, match=message):
        read_captions(tmp_path)


def test_references_are_ordered_by_number(tmp_path):
    references = ["control/a.png", "control/a_2.wav", "control/a_10.png", "control/a_1.png"]
    write_files(tmp_path, dict.fromkeys(["videos/a.mp4", "videos/a_1.mp4", "control/b.png", *references], ""))
    files, unused = find_dataset_files(tmp_path, replace(get_default_config("flow"), references=tmp_path / "control"))
    names = [[path.name for path in file.reference_paths] for file in files]
    assert names == [["a.png", "a_2.wav", "a_10.png"], ["a_1.png"]]
    assert unused == ["control/b.png"]
