import functools
import json
import math
import operator
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import before_denoise

import packing
from packing import minimax_h3_packed_sequence as pack_keyframes
from packing import minimax_h3_packed_sequence_ref2va_blocks as pack_references
from tests.support.measures import measure_cpu_seconds, measure_peak_bytes

BUILDERS = {"keyframes": pack_keyframes, "references": pack_references}
DTYPES = {  # every other tensor is int64
    "img_position_ids": torch.float64,
    **dict.fromkeys(["cu_seqlens", "document_id"], torch.int32),
    **dict.fromkeys(["update_mask", "audio_update_mask", "image_mask", "audio_mask"], torch.bool),
}
ROW_FIELDS = ("img_position_ids", "token_tags", "input_ids", "image_mask", "audio_mask", "document_id")

SMALL = {"text_len": 5, "latent_t": 7, "latent_h": 4, "latent_w": 4, "audio_t": 37}  # 107 rows
FIRST_FRAME = {"include_keyframe_cond": True, "keyframe_frame_indices": [0], "frame_count": 22}
IMAGE = {"kind": "image", "latent_h": 4, "latent_w": 4}
AUDIO = {"kind": "audio", "ref_audio_t": 3}
CLIP = {"kind": "video_audio", "latent_t": 2, "latent_h": 4, "latent_w": 4, "ref_audio_t": 8}


@pytest.fixture(scope="module")
def vectors(shared_data):
    return json.loads((shared_data / "packing_vectors.json").read_text())


def pack_small_keyframes(**overrides):
    return pack_keyframes(**SMALL | FIRST_FRAME | overrides)


def pack_small_references(**overrides):
    return pack_references(**SMALL | {"ref_blocks": []} | overrides)


def convert_to_json(layout):
    """Equal text means equal bits: JSON writes decimals that read back exactly, and tells -0.0 from 0.0."""
    return {name: json.dumps(value, sort_keys=True, default=torch.Tensor.tolist) for name, value in layout.items()}


def sample_resolution(rng):
    return {"latent_h": 2 * rng.randint(8, 42), "latent_w": 2 * rng.randint(8, 42)}


def sample_target(rng):
    """The sizes of a 2 to 15 s clip, and its frame count."""
    chunks = rng.randint(3, 21)
    frames = 17 * chunks + 5
    sizes = {"text_len": rng.randint(1, 3000), "latent_t": 5 * chunks + 2, "audio_t": round(frames * 5 / 3)}
    return sizes | sample_resolution(rng), frames


def sample_reference(rng):
    kind = rng.choice(["image", "audio", "video", "video_audio"])
    block = {"kind": kind}
    if kind != "audio":
        block |= sample_resolution(rng)
    if kind != "image":
        block["ref_audio_t"] = 0 if kind == "video" else rng.randint(1, 600)
    if kind.startswith("video"):
        block["latent_t"] = 5 * rng.randint(0, 21) + 2
    return block


def sample_references(seed):
    rng = random.Random(seed)
    return sample_target(rng)[0] | {"ref_blocks": [sample_reference(rng) for _ in range(rng.randint(0, 5))]}


def make_diffusers_arguments(sizes):
    return {
        "text_token_tags": torch.ones(sizes["text_len"], dtype=torch.int64),
        "num_latent_frames": sizes["latent_t"],
        "latent_height": sizes["latent_h"],
        "latent_width": sizes["latent_w"],
        "num_audio_latents": sizes["audio_t"],
        "patch_size": (1, 2, 2),
        "audio_channels": 2,
        "audio_tag": 2,
        "video_tag": 0,
    }


def assert_agrees_with_diffusers(layout, expected):
    positions, tags, video_rows, audio_rows, text_rows, held_video, held_audio = expected
    used = len(tags)
    assert layout["cu_seqlens"][1] == used
    assert torch.equal(layout["img_position_ids"][:used].view(torch.int64), positions.view(torch.int64))
    assert torch.equal(layout["token_tags"][:used], tags)
    assert torch.equal(layout["img_pos"], video_rows)
    assert torch.equal(layout["audio_pos"], audio_rows)
    assert torch.equal(layout["text_pos"], text_rows)
    assert torch.equal(layout["update_mask"], torch.arange(len(video_rows)) >= held_video)
    if "audio_update_mask" in layout:
        assert torch.equal(layout["audio_update_mask"], torch.arange(len(audio_rows)) >= held_audio)


def test_recorded_vectors_match_exactly(vectors):
    assert len(vectors["cases"]) == 28
    for case in vectors["cases"]:
        layout = BUILDERS[case["builder"]](**case["inputs"])
        assert convert_to_json(layout) == convert_to_json(case["outputs"]), case["name"]
        assert isinstance(layout.pop("video_spans"), tuple)
        for name, tensor in layout.items():
            assert tensor.dtype == DTYPES.get(name, torch.int64), (case["name"], name)


def test_invalid_vectors_are_rejected(vectors):
    assert len(vectors["rejected"]) == 11
    for case in vectors["rejected"]:
        with pytest.raises(ValueError, match="|".join(case["inputs"])):
            BUILDERS[case["builder"]](**case["inputs"])


@pytest.mark.parametrize("anchors", [(), ("first",), ("last",), ("first", "last")], ids="+".join)
def test_keyframe_layouts_match_diffusers(anchors):
    indices = [{"first": 0, "last": -1}[anchor] for anchor in anchors] or None
    for seed in range(20):
        sizes, frames = sample_target(random.Random(seed))
        layout = pack_keyframes(
            **sizes, include_keyframe_cond=bool(anchors), keyframe_frame_indices=indices, frame_count=frames
        )
        expected = before_denoise.MiniMaxH3PrepareLayoutStep.build_packed_sequence(
            **make_diffusers_arguments(sizes), keyframe_anchors=anchors
        )
        assert_agrees_with_diffusers(layout, expected)


@pytest.mark.parametrize("seed", range(40))
def test_reference_layouts_match_diffusers(seed, monkeypatch):
    # diffusers' last bits depend on the builtin `sum`, which changed in Python 3.12. Give it the one from 3.11.
    monkeypatch.setattr(before_denoise, "sum", lambda terms: functools.reduce(operator.add, terms, 0), raising=False)
    arguments = sample_references(seed)
    blocks = arguments["ref_blocks"]
    expected = before_denoise.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence(
        **make_diffusers_arguments(arguments),
        references=[
            SimpleNamespace(kind=block["kind"].removesuffix("_audio"), has_audio=bool(block.get("ref_audio_t")))
            for block in blocks
        ],
        condition_latents=[
            torch.empty(1, 0, block.get("latent_t", 1), block["latent_h"], block["latent_w"])
            for block in blocks
            if block["kind"] != "audio"
        ],
        audio_condition_latents=[
            torch.empty(2 * block["ref_audio_t"], 0) for block in blocks if block.get("ref_audio_t")
        ],
    )
    assert_agrees_with_diffusers(pack_references(**arguments), expected)


@pytest.mark.parametrize("seed", range(15))
def test_padding_is_appended_without_changing_rows(seed):
    arguments = sample_references(seed) | {"temporal_offset": 425.5}
    rounded = pack_references(**arguments)
    _, used, length = rounded["cu_seqlens"].tolist()
    assert length == 64 * math.ceil(used / 64) == rounded["seq_len"]

    longer = length + 64 * seed
    pinned = pack_references(**arguments, seq_len=longer)
    assert pinned["cu_seqlens"].tolist() == [0, used, longer]
    for name, pad_value in zip(ROW_FIELDS, (0.0, -1, -1, False, False, 1), strict=True):
        assert len(pinned[name]) == longer
        assert torch.equal(pinned[name][:used], rounded[name][:used])
        assert (pinned[name][used:] == pad_value).all()
    listed = torch.cat([pinned["text_pos"], pinned["img_pos"], pinned["audio_pos"]])
    assert torch.equal(listed.sort().values, torch.arange(used))


@pytest.mark.parametrize("seed", range(10))
def test_temporal_offset_is_added_last_to_audio_and_video(seed):
    arguments, offset = sample_references(seed), (255 * seed + 17) * (5 / 3)
    plain = pack_references(**arguments)
    moves = plain["audio_mask"].clone()
    for span in plain["video_spans"]:
        moves[span["start"] : span["start"] + math.prod(span["latent_grid"])] = True
    expected = plain["img_position_ids"]
    expected[moves, 0] += offset
    assert torch.equal(pack_references(**arguments, temporal_offset=offset)["img_position_ids"], expected)


@pytest.mark.parametrize("seed", range(10))
def test_media_time_origin_decouples_positions_from_prompt(seed):
    arguments = sample_references(seed)
    longest = pack_references(**arguments | {"text_len": 3000})
    shorter = pack_references(**arguments, media_time_origin=3000)
    for rows in ("img_pos", "audio_pos"):
        assert torch.equal(shorter["img_position_ids"][shorter[rows]], longest["img_position_ids"][longest[rows]])


@pytest.mark.parametrize("seed", range(10))
def test_latent_guide_overlaps_target_start(seed):
    arguments = sample_references(seed)
    canvas = {side: arguments[side] for side in ("latent_h", "latent_w")}
    arguments["ref_blocks"].append({"kind": "latent_guide", "latent_t": 7, "ref_audio_t": 37, **canvas})
    layout = pack_references(**arguments, temporal_offset=425.0)
    positions, (*_, guide, target) = layout["img_position_ids"], layout["video_spans"]
    rows = math.prod(guide["latent_grid"])
    assert torch.equal(positions[guide["start"] :][:rows], positions[target["start"] :][:rows])
    target_audio = positions[layout["audio_pos"][layout["audio_update_mask"]]].view(2, -1, 3)
    assert torch.equal(positions[guide["start"] - 74 : guide["start"]].view(2, 37, 3), target_audio[:, :37])


def test_aliases_give_same_layout():
    expected = convert_to_json(pack_small_references(ref_blocks=[AUDIO, CLIP], temporal_offset=2.0))
    blocks = ({"type": "audio", "ref_audio_t": np.int32(3)}, CLIP | {"kind": "video"})
    for offset in (2, np.float32(2)):
        assert (
            convert_to_json(pack_small_references(ref_blocks=blocks, temporal_offset=offset, latent_t=np.int64(7)))
            == expected
        )


def test_mono_audio_uses_left_edge():
    stereo, mono = pack_small_keyframes(), pack_small_keyframes(audio_channel=1)
    assert torch.equal(
        mono["img_position_ids"][mono["audio_pos"]], stereo["img_position_ids"][stereo["audio_pos"][:37]]
    )


@pytest.mark.parametrize("value", [-2, True, 64.0, "64", math.nan, math.inf, 10**400], ids=lambda v: repr(v)[:8])
def test_counts_must_be_valid_integers(value):
    for build, own in ((pack_small_keyframes, "frame_count"), (pack_small_references, "media_time_origin")):
        for name in (*SMALL, "audio_channel", "seq_len", own):
            with pytest.raises(ValueError, match=f"^{name} "):
                build(**{name: value})
    for name, block in (("ref_blocks", CLIP), ("guide_blocks", CLIP | {"frame_index": 0})):
        for key in block:
            with pytest.raises(ValueError, match=rf"^{name}\[1\]\.{key} "):
                pack_small_references(**{name: [block, block | {key: value}]})


@pytest.mark.parametrize("build", [pack_small_keyframes, pack_small_references])
@pytest.mark.parametrize(
    ("name", "value"),
    [("latent_h", 5), ("latent_w", 0), ("audio_t", 0), ("audio_channel", 0), ("text_len", None)]
    + [("seq_len", length) for length in (0, 64, 130, 2**20 + 64)],
)
def test_invalid_sizes_are_rejected(build, name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        build(**{name: value})


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"keyframe_frame_indices": indices}, "keyframe_frame_indices")
        for indices in (None, 0, [], [False], [0.0], [0, 0], [-1, 0], [10], [21], [-2], [0, 21])
    ]
    + [
        ({"include_keyframe_cond": False}, "keyframe_frame_indices"),
        ({"include_keyframe_cond": False, "keyframe_frame_indices": []}, "keyframe_frame_indices"),
        ({"include_keyframe_cond": False, "keyframe_frame_indices": None, "frame_count": 0}, "frame_count"),
        ({"include_keyframe_cond": "no"}, "include_keyframe_cond"),
        ({"frame_count": None}, "frame_count"),
        ({"frame_count": 1, "keyframe_frame_indices": [0, -1]}, "frame_count"),
        ({"latent_t": 0}, "latent_t"),
    ],
)
def test_invalid_keyframes_are_rejected(overrides, name):
    with pytest.raises(ValueError, match=f"^{name} "):
        pack_small_keyframes(**overrides)


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"temporal_offset": offset}, "temporal_offset")
        for offset in (-0.5, math.nan, math.inf, True, "1", None, 10**400)
    ]
    + [
        ({"media_time_origin": 4}, "media_time_origin"),
        ({"ref_blocks": None}, "ref_blocks"),
        ({"ref_blocks": IMAGE}, "ref_blocks"),
        ({"ref_blocks": ["image"]}, "ref_blocks[0]"),
        ({"ref_blocks": [{}]}, "ref_blocks[0].kind"),
        ({"ref_blocks": [IMAGE | {"type": "audio"}]}, "ref_blocks[0].type"),
        ({"ref_blocks": [IMAGE | {"latent_t": 2}]}, "ref_blocks[0].latent_t"),
        ({"ref_blocks": [IMAGE | {"frame_index": 2}]}, "ref_blocks[0].frame_index"),
        ({"ref_blocks": [IMAGE | {"latent_w": 3}]}, "ref_blocks[0].latent_w"),
        ({"ref_blocks": [IMAGE | {"kind": "video", "latent_t": 2}]}, "ref_blocks[0].ref_audio_t"),
        ({"ref_blocks": [AUDIO | {"latent_h": 4}]}, "ref_blocks[0].latent_h"),
        ({"ref_blocks": [CLIP | {"latent_t": 0}]}, "ref_blocks[0].latent_t"),
        ({"ref_blocks": [CLIP | {"kind": "latent_guide"}] * 2}, "ref_blocks[0]"),
        ({"ref_blocks": [AUDIO, IMAGE], "latent_t": 0}, "ref_blocks[1]"),
        ({"guide_blocks": ""}, "guide_blocks"),
        ({"guide_blocks": [IMAGE]}, "guide_blocks[0].frame_index"),
        ({"guide_blocks": [IMAGE | {"frame_index": 0}], "latent_t": 0}, "guide_blocks[0]"),
        ({"guide_blocks": [CLIP | {"frame_index": 0, "kind": "latent_guide"}]}, "guide_blocks[0].kind"),
        ({"guide_blocks": [CLIP | {"frame_index": 0, "kind": "video"}]}, "guide_blocks[0].ref_audio_t"),
        ({"guide_blocks": [CLIP | {"frame_index": 0, "ref_audio_t": 0}]}, "guide_blocks[0].ref_audio_t"),
        ({"guide_blocks": [AUDIO | {"frame_index": 0, "ref_audio_t": 0}]}, "guide_blocks[0].ref_audio_t"),
    ],
)
def test_invalid_references_are_rejected(overrides, name):
    with pytest.raises(ValueError) as refusal:
        pack_small_references(**overrides)
    assert str(refusal.value).split()[0] == name


def test_row_limit_is_inclusive():
    limit = packing.MINIMAX_H3_MAX_PAD_SEQ_LEN
    assert pack_small_references(text_len=limit - 102, seq_len=limit)["cu_seqlens"].tolist() == [0, 2**20, 2**20]
    with pytest.raises(ValueError, match=f"needs {limit + 1} rows"):
        pack_small_references(text_len=limit - 101)


def test_oversize_layout_is_rejected_before_allocation():
    def pack_oversize_layouts():
        for name in (*SMALL, "audio_channel", "seq_len"):
            with pytest.raises(ValueError, match=name):
                pack_small_keyframes(**{name: 2**21}, keyframe_frame_indices=[-1])
        with pytest.raises(ValueError, match="ref_blocks"):
            pack_small_references(ref_blocks=[CLIP | {"latent_t": 2**21}])

    assert measure_peak_bytes(pack_oversize_layouts) < 500_000


def test_longest_clip_packs_quickly():
    build = functools.partial(pack_small_keyframes, text_len=500, latent_t=107, latent_h=48, latent_w=84, audio_t=603)
    assert build()["seq_len"] == 110_592
    assert min(measure_cpu_seconds(build) for _ in range(10)) < 0.025  # a Python loop over the rows takes longer
