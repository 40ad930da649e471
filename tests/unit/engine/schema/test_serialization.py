from pathlib import Path

from h3_engine.schema.request import Lora, Reference, Request
from h3_engine.schema.serialization import parse_request


def test_keys_map_to_fields(tmp_path):
    (tmp_path / "style.safetensors").touch()
    scalars = {"prompt": "A fox", "canvas": "64x64", "duration": 3, "seed": 4, "preset": "draft", "steps": 5}
    files = {
        "first_frame": "a.png",
        "last-frame": "/b.png",
        "ref": ["~/c.png", {"path": "d.mov", "start": 2, "sound": False}],
        "ref-size": "full",
        "lora": ["style.safetensors:-0.5", "owner/repo"],
    }
    assert parse_request(scalars | files, tmp_path) == Request(
        first_frame=tmp_path / "a.png",
        last_frame=Path("/b.png"),
        references=(Reference(Path.home() / "c.png"), Reference(tmp_path / "d.mov", 2, False)),
        ref_size="full",
        loras=(Lora(tmp_path / "style.safetensors", -0.5), Lora("owner/repo")),
        **scalars,
    )


def test_null_means_default(tmp_path):
    assert parse_request({"prompt": "A fox", "duration": None, "lora": None}, tmp_path) == Request("A fox")


def test_single_item_needs_no_list(tmp_path):
    request = parse_request({"prompt": "A fox", "ref": "a.png"}, tmp_path)
    assert request == Request("A fox", references=(Reference(tmp_path / "a.png"),))
