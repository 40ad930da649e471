"""The keys of a batch line for edits, extensions and variations."""

import json

from h3_engine.schema.options import list_input_files
from h3_engine.schema.request import Keyframe, Request
from h3_engine.schema.serialization import parse_request
from h3_studio.cli.batch import read_batch


def test_every_feature_has_a_key(tmp_path):
    names = {field: f"{field}.bin" for field in ("soundtrack", "extend", "source", "mask")}
    scalars = {"strength": 0.5, "new_sound": True, "variations": 2}
    line = {"prompt": "A.", "keyframe": {"seconds": 1, "path": "k.png"}, "retake": [1, 2], "window-prompt": "B."}
    request = parse_request(line | names | scalars, tmp_path)
    paths = {field: tmp_path / name for field, name in names.items()}
    keyframes = (Keyframe(1, tmp_path / "k.png"),)
    assert request == Request("A.", keyframes=keyframes, retake=(1, 2), window_prompts=("B.",), **paths, **scalars)
    assert set(list_input_files(request)) == {*paths.values(), tmp_path / "k.png"}


def test_variation_output_collides_with_later_line(tmp_path):
    lines = [{"prompt": "A.", "variations": 2, "output": "a.mp4"}, {"prompt": "B.", "output": "a-2.mp4"}]
    (tmp_path / "batch").write_text("\n".join(map(json.dumps, lines)))
    assert "is also the output of line 1" in str(list(read_batch(tmp_path / "batch"))[1])
