from pathlib import Path

from h3_engine.schema.request import Keyframe, Lora, Reference, Request
from h3_studio.api.gradio_schema import CLIP_API, STREAM_API
from h3_studio.api.uploads import make_file_data

# Clients pass arguments by position, so these prefixes never change.
CLIP_ARGUMENTS = """prompt image_path last_image_path canvas duration steps seed upsample references ref_size preset
loras keyframes soundtrack extend source retake mask strength new_sound window_prompts variations"""
STREAM_ARGUMENTS = """prompt canvas duration seed steps loras opening prompt_changes chunk window sampler noisy_context
match_moments"""


def test_clip_argument_order_is_stable():
    assert list(CLIP_API.signature.parameters)[:22] == CLIP_ARGUMENTS.split()


def test_stream_argument_order_is_stable():
    assert list(STREAM_API.signature.parameters)[:13] == STREAM_ARGUMENTS.split()


def test_arguments_map_to_fields():
    file, path = make_file_data("/uploads/a"), Path("/uploads/a")
    arguments = CLIP_API.bind_arguments(["A fox.", file, None, "64x64", 2, 3.0]) | {
        "references": [file, {"file": file, "start": 1, "sound": None}],
        "keyframes": {"seconds": 1, "file": file},
        "loras": ["owner/repo", {"source": file, "scale": 0.5}],
    }
    assert CLIP_API.parse_request(arguments) == Request(
        "A fox.",
        first_frame=path,
        canvas="64x64",
        duration=2,
        steps=3,
        references=(Reference(path), Reference(path, start=1)),
        keyframes=(Keyframe(1, path),),
        loras=(Lora("owner/repo", from_visitor=True), Lora(path, 0.5)),
    )
