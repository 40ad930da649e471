"""Row layouts of MiniMax-H3's packed sequence. Needs only torch and NumPy.

Rows run: text, conditions, target audio, target video, padding. Each has a float64 position (t, h, w), where one unit
of t is 1/40 s. The two public functions take vLLM-Omni's keyword arguments and return its fields;
docs/reference/packing.md lists them. Positions are meant to be exact to the bit, so the order of the floating-point
operations here matters.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

MINIMAX_H3_SEQ_ALIGN = 64
MINIMAX_H3_MAX_PAD_SEQ_LEN = 1 << 20

VIDEO_TAG, TEXT_TAG, AUDIO_TAG, PAD_TAG = 0, 1, 2, -1

# The placeholders in `input_ids`.
_PAD_ID, _TEXT_ID = -1, -5
_VIDEO_ID, _FIRST_VIDEO_ID, _LAST_VIDEO_ID, _VIDEO_CONDITION_ID = -2, -3, -4, -11
_AUDIO_ID, _FIRST_AUDIO_ID, _AUDIO_CONDITION_ID = -14, -15, -17

_PATCH = 2  # a row is 2x2 latents
_GRID_SCALE = 32  # a square frame spans [0, 32) on both axes
_FRAME_TIME = 5 / 3  # one frame at 24 fps, in units of t
_FRAMES_PER_LATENT = (1, 4, 4, 4, 4)
_MAX_EXACT_INTEGER = 1 << 53  # float64 skips integers beyond this

_CLIP_KEYS = ("latent_t", "latent_h", "latent_w", "ref_audio_t")
_GUIDE_KEYS = {
    "image": ("latent_h", "latent_w"),
    "audio": ("ref_audio_t",),
    "video": _CLIP_KEYS,
    "video_audio": _CLIP_KEYS,
}
_REFERENCE_KEYS = {**_GUIDE_KEYS, "latent_guide": _CLIP_KEYS}


@dataclass(frozen=True)
class _Block:
    """Video and audio latents that start at the same time. A block without video has the target's height and width."""

    kind: str  # a key of _REFERENCE_KEYS, "first_frame", "last_frame" or "target"
    latent_t: int
    latent_h: int
    latent_w: int
    audio_t: int
    frame_index: int | None = None  # set on guide blocks only

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.latent_t, self.latent_h // _PATCH, self.latent_w // _PATCH

    @property
    def is_image(self) -> bool:
        return self.kind in ("image", "first_frame", "last_frame")


def minimax_h3_packed_sequence(
    *,
    text_len: int,
    latent_t: int,
    latent_h: int,
    latent_w: int,
    audio_t: int,
    audio_channel: int = 2,
    include_keyframe_cond: bool,
    keyframe_frame_indices: Sequence[int] | None = None,
    frame_count: int | None = None,
    seq_len: int | None = None,
) -> dict[str, Any]:
    """Lay out a clip made from text alone, or from text and its first frame, last frame or both."""
    target = _make_target_block(_check_integer("latent_t", latent_t, 1), latent_h, latent_w, audio_t)
    keyframes = [
        _Block(kind, 1, target.latent_h, target.latent_w, audio_t=0)
        for kind in _get_keyframe_kinds(include_keyframe_cond, keyframe_frame_indices, frame_count)
    ]
    layout = _build_layout(text_len, keyframes, target, audio_channel, seq_len)
    del layout["audio_update_mask"]  # no audio row is a condition here, and vLLM-Omni has no such field
    return layout


def minimax_h3_packed_sequence_ref2va_blocks(
    *,
    text_len: int,
    latent_t: int,
    latent_h: int,
    latent_w: int,
    audio_t: int,
    ref_blocks: Sequence[Mapping[str, object]],
    audio_channel: int = 2,
    seq_len: int | None = None,
    guide_blocks: Sequence[Mapping[str, object]] | None = None,
    temporal_offset: float = 0.0,
    media_time_origin: int | None = None,
) -> dict[str, Any]:
    """Lay out a clip made from text, ordered references and guides. `latent_t=0` asks for audio only."""
    target = _make_target_block(latent_t, latent_h, latent_w, audio_t)
    guides = [] if guide_blocks is None else _parse_blocks("guide_blocks", guide_blocks, target, are_guides=True)
    references = _parse_blocks("ref_blocks", ref_blocks, target, are_guides=False)
    _check_latent_guide(references, target)
    offset = _check_temporal_offset(temporal_offset)
    return _build_layout(text_len, guides + references, target, audio_channel, seq_len, media_time_origin, offset)


# The builder


def _build_layout(
    text_len: int,
    conditions: list[_Block],
    target: _Block,
    audio_channel: int,
    seq_len: int | None,
    media_time_origin: int | None = None,
    temporal_offset: float = 0.0,
) -> dict[str, Any]:
    text_len = _check_integer("text_len", text_len, 0)
    audio_channel = _check_integer("audio_channel", audio_channel, 1)
    clock = text_len if media_time_origin is None else _check_integer("media_time_origin", media_time_origin, text_len)
    blocks = [*conditions, target]
    rows, num_rows = _assign_rows(text_len, blocks, audio_channel)
    seq_len = _get_padded_length(num_rows, seq_len)  # nothing is allocated before this check

    positions = np.zeros((seq_len, 3), np.float64)
    tags = np.full(seq_len, PAD_TAG, np.int64)
    ids = np.full(seq_len, _PAD_ID, np.int64)
    positions[:text_len, 0] = np.arange(text_len)
    tags[:text_len], ids[:text_len] = TEXT_TAG, _TEXT_ID

    spans = []
    for block, start_time, (video, audio) in zip(blocks, _compute_start_times(blocks, float(clock)), rows, strict=True):
        _write_positions(
            block, start_time, 0.0 if block.is_image else temporal_offset, positions[video], positions[audio]
        )
        tags[video], ids[video] = VIDEO_TAG, _VIDEO_CONDITION_ID
        tags[audio], ids[audio] = AUDIO_TAG, _AUDIO_CONDITION_ID
        if block.latent_t and not block.is_image:
            role = "target" if block is target else "reference"
            spans.append({"start": video.start, "latent_grid": block.grid, "role": role})

    video, audio = rows[-1]  # the target's
    ids[video], ids[audio] = _VIDEO_ID, _AUDIO_ID
    ids[audio.start] = _FIRST_AUDIO_ID
    if target.latent_t:
        ids[video.start], ids[video.stop - 1] = _FIRST_VIDEO_ID, _LAST_VIDEO_ID

    image_mask, audio_mask = tags == VIDEO_TAG, tags == AUDIO_TAG
    img_pos, audio_pos = np.flatnonzero(image_mask), np.flatnonzero(audio_mask)
    arrays = {
        "seq_len": np.array(seq_len, np.int64),
        "input_ids": ids,
        "image_mask": image_mask,
        "audio_mask": audio_mask,
        "img_pos": img_pos,
        "audio_pos": audio_pos,
        "text_pos": np.arange(text_len, dtype=np.int64),
        "update_mask": img_pos >= video.start,
        "audio_update_mask": audio_pos >= audio.start,
        "img_position_ids": positions,
        "token_tags": tags,
        "cu_seqlens": np.array([0, num_rows, seq_len], np.int32),
        "document_id": (tags == PAD_TAG).astype(np.int32),
        "latent_grid": np.array(target.grid, np.int64),
        "video_row_start": np.array(video.start, np.int64),
    }
    return {**{name: torch.from_numpy(array) for name, array in arrays.items()}, "video_spans": tuple(spans)}


def _assign_rows(text_len: int, blocks: list[_Block], audio_channel: int) -> tuple[list[tuple[slice, slice]], int]:
    """Return each block's (video, audio) rows and the total row count. Audio comes first, except in a guide."""
    rows, start = [], text_len
    for block in blocks:
        video_rows, audio_rows = math.prod(block.grid), block.audio_t * audio_channel
        end = start + video_rows + audio_rows
        if block.frame_index is None:
            rows.append((slice(start + audio_rows, end), slice(start, start + audio_rows)))
        else:
            rows.append((slice(start, start + video_rows), slice(start + video_rows, end)))
        start = end
    return rows, start


def _compute_start_times(blocks: list[_Block], clock: float) -> list[float]:
    """Return each block's start time. References advance `clock`; the target, which is last, starts at its end."""
    start_times = []
    for block in blocks:
        start_times.append(clock)
        clock += _get_clock_advance(block)
    for index, block in enumerate(blocks):
        if block.frame_index is not None:
            start_times[index] = clock + _FRAME_TIME * block.frame_index
        elif block.kind == "last_frame":
            # This total is NumPy's pairwise sum, which rounds differently from a reference's running sum.
            start_times[index] = (clock + float(_get_latent_durations(blocks[-1].latent_t).sum())) - _FRAME_TIME
    return start_times


def _get_clock_advance(block: _Block) -> float:
    if block.frame_index is not None or block.kind in ("first_frame", "last_frame", "latent_guide", "target"):
        return 0.0
    if block.kind == "image":
        return 1.0
    return max(float(block.audio_t), float(_get_latent_boundaries(block.latent_t)[-1]))


def _get_latent_durations(latent_t: int) -> np.ndarray:
    return _FRAME_TIME * np.resize(_FRAMES_PER_LATENT, latent_t)


def _get_latent_boundaries(latent_t: int) -> np.ndarray:
    """Return the start time of each video latent, followed by the end time of the last one.

    Summed left to right. The builtin `sum` would not do: it compensates for rounding from Python 3.12 on.
    """
    return np.concatenate([[0.0], _get_latent_durations(latent_t).cumsum()])


def _get_axis_coordinates(side: int, area: int) -> np.ndarray:
    """Return the coordinates of the rows along one side of a frame, scaled so that every frame has the same area."""
    extent = side / math.sqrt(area)
    start = (1 - extent) / 2
    return np.linspace(start, start + extent, side // _PATCH, endpoint=False) * _GRID_SCALE


def _write_positions(block: _Block, start_time: float, offset: float, video: np.ndarray, audio: np.ndarray) -> None:
    """Write a block's positions into its video and audio rows, both contiguous (rows, 3) views that hold zeros.

    The offset is added last: folded into the origin, it would round differently.
    """
    area = block.latent_h * block.latent_w
    columns = _get_axis_coordinates(block.latent_w, area)
    if block.latent_t:
        frames = video.reshape(*block.grid, 3)
        frames[..., 0] = ((start_time + _get_latent_boundaries(block.latent_t)[:-1]) + offset)[:, None, None]
        frames[..., 1] = _get_axis_coordinates(block.latent_h, area)[:, None]
        frames[..., 2] = columns
    if block.audio_t:
        channels = audio.reshape(-1, block.audio_t, 3)
        channels[..., 0] = (start_time + np.arange(block.audio_t)) + offset
        channels[0, :, 2], channels[1:, :, 2] = columns[0], columns[-1]


# Reading and checking the arguments


def _check_integer(name: str, value: object, min_value: int, max_value: int = _MAX_EXACT_INTEGER) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    number = int(value)
    if number < min_value:
        raise ValueError(f"{name} must be at least {min_value}, got {number}")
    if number > max_value:
        raise ValueError(f"{name} must be at most {max_value}, got {number}")
    return number


def _check_latent_side(name: str, value: object) -> int:
    side = _check_integer(name, value, _PATCH, _PATCH * MINIMAX_H3_MAX_PAD_SEQ_LEN)
    if side % _PATCH:
        raise ValueError(f"{name} must be even, because a row is 2x2 latents; got {side}")
    return side


def _check_temporal_offset(value: object) -> float:
    # NaN fails the comparison, and so does an integer too large to become a float.
    number = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number <= sys.float_info.max:
        raise ValueError(f"temporal_offset must be a finite number, at least 0; got {value!r}")
    return float(number)


def _check_sequence(name: str, value: object) -> Sequence[object]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise ValueError(f"{name} must be a list, got {value!r}")
    return value


def _get_padded_length(num_rows: int, seq_len: int | None) -> int:
    if num_rows > MINIMAX_H3_MAX_PAD_SEQ_LEN:
        raise ValueError(
            f"the layout needs {num_rows} rows and seq_len is limited to {MINIMAX_H3_MAX_PAD_SEQ_LEN}; reduce "
            "text_len, latent_t, latent_h, latent_w, audio_t, audio_channel, ref_blocks or guide_blocks"
        )
    if seq_len is None:
        return num_rows + -num_rows % MINIMAX_H3_SEQ_ALIGN
    pinned = _check_integer("seq_len", seq_len, 1, MINIMAX_H3_MAX_PAD_SEQ_LEN)
    if pinned % MINIMAX_H3_SEQ_ALIGN:
        raise ValueError(f"seq_len must be a multiple of {MINIMAX_H3_SEQ_ALIGN}, got {pinned}")
    if pinned < num_rows:
        raise ValueError(f"seq_len must cover the {num_rows} rows in use, got {pinned}")
    return pinned


def _make_target_block(latent_t: int, latent_h: int, latent_w: int, audio_t: int) -> _Block:
    return _Block(
        "target",
        _check_integer("latent_t", latent_t, 0),
        _check_latent_side("latent_h", latent_h),
        _check_latent_side("latent_w", latent_w),
        _check_integer("audio_t", audio_t, 1),
    )


def _get_keyframe_kinds(include: object, frame_indices: object, frame_count: object) -> list[str]:
    if not isinstance(include, bool | np.bool_):
        raise ValueError(f"include_keyframe_cond must be True or False, got {include!r}")
    if not include:
        if frame_indices is not None:
            raise ValueError("keyframe_frame_indices needs include_keyframe_cond=True")
        if frame_count is not None:
            _check_integer("frame_count", frame_count, 1)
        return []
    name = "keyframe_frame_indices"
    indices = [_check_integer(name, index, -1) for index in _check_sequence(name, frame_indices)]
    if indices not in ([0], [-1], [0, -1]):
        raise ValueError(f"{name} must be [0], [-1] or [0, -1], got {indices}")
    num_frames = _check_integer("frame_count", frame_count, len(indices))  # two keyframes cannot share a frame
    return ["last_frame" if index % num_frames else "first_frame" for index in indices]


def _parse_blocks(name: str, blocks: object, target: _Block, *, are_guides: bool) -> list[_Block]:
    entries = enumerate(_check_sequence(name, blocks))
    return [_parse_block(f"{name}[{index}]", entry, target, are_guides) for index, entry in entries]


def _parse_block(name: str, entry: object, target: _Block, is_guide: bool) -> _Block:
    if not isinstance(entry, Mapping):
        raise ValueError(f"{name} must be a dict, got {entry!r}")
    kinds = _GUIDE_KEYS if is_guide else _REFERENCE_KEYS
    kind = entry.get("kind", entry.get("type"))
    if not isinstance(kind, str) or kind not in kinds:
        raise ValueError(f"{name}.kind must be one of {', '.join(kinds)}; got {kind!r}")
    if entry.get("type", kind) != kind:
        raise ValueError(f"{name}.type is another name for kind, but the two differ: {entry['type']!r}, {kind!r}")
    keys = (*kinds[kind], "frame_index") if is_guide else kinds[kind]
    for key in entry:
        if key not in ("kind", "type", *keys):
            raise ValueError(f"{name}.{key} has no meaning here; kind {kind!r} takes {', '.join(keys)}")
    for key in keys:
        if key not in entry:
            raise ValueError(f"{name}.{key} is required for kind {kind!r}")

    block = _Block(
        kind,
        0 if kind == "audio" else _check_integer(f"{name}.latent_t", entry.get("latent_t", 1), 1),
        _check_latent_side(f"{name}.latent_h", entry.get("latent_h", target.latent_h)),
        _check_latent_side(f"{name}.latent_w", entry.get("latent_w", target.latent_w)),
        _check_integer(f"{name}.ref_audio_t", entry.get("ref_audio_t", 0), 0),
        _check_integer(f"{name}.frame_index", entry["frame_index"], 0) if is_guide else None,
    )
    if block.latent_t and not target.latent_t:
        raise ValueError(f"{name} has video frames, but latent_t=0 requests audio only")
    if is_guide and bool(block.audio_t) != (kind in ("audio", "video_audio")):
        raise ValueError(f"{name}.ref_audio_t must be 0 in a video guide and positive in an audio or video_audio guide")
    return block


def _check_latent_guide(references: list[_Block], target: _Block) -> None:
    for index, block in enumerate(references):
        if block.kind != "latent_guide":
            continue
        name = f"ref_blocks[{index}]"
        if index != len(references) - 1:
            raise ValueError(f"{name} is a latent_guide, so it must be the last block")
        if (block.latent_h, block.latent_w) != (target.latent_h, target.latent_w):
            raise ValueError(f"{name} must have the target's latent_h x latent_w, {target.latent_h}x{target.latent_w}")
        _check_integer(f"{name}.latent_t", block.latent_t, 1, target.latent_t)
        _check_integer(f"{name}.ref_audio_t", block.audio_t, 0, target.audio_t)
