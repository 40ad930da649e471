"""A directory of images and videos, read and validated on the CPU before any weights are loaded."""

import sys
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from h3_engine import geometry, limits
from h3_engine.distributed.env import get_rank, get_world_size
from h3_engine.distributed.group import all_gather_object
from h3_engine.errors import InputError
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.probe import probe_media
from h3_engine.media.video import count_frames
from h3_engine.planning.preflight import check_seq_len, select_references
from h3_engine.planning.prompt_inputs import tokenize_prompt_from_shapes
from h3_engine.schema.request import Reference
from h3_engine.schema.resolution import Size, get_default_canvas, get_kept_fraction, shrink_to_area
from h3_engine.utils.paths import get_display_name
from h3_engine.weights.checkpoint import Checkpoint
from h3_train.clip import Clip, HashedFile, ReferenceFile
from h3_train.conditions import load_conditions, tokenize_caption
from h3_train.config import TrainingConfig
from h3_train.dataset_files import DatasetFile, find_dataset_files
from h3_train.types import ClipShape

MIN_FRAMES = geometry.OVERLAP_FRAMES  # the shortest clip that the VAE accepts
_MAX_NAMES_PER_NOTE = 5
_NUM_READER_THREADS = 4


class _FileContent(NamedTuple):
    file: DatasetFile
    clips: list[Clip]
    num_unused_frames: int = 0  # at the end of a video
    warnings: tuple[str, ...] = ()  # about its references


def read_dataset(
    directory: Path, config: TrainingConfig, checkpoint: Checkpoint, only_names: Collection[str] | None = None
) -> tuple[list[Clip], list[str]]:
    """Return the clips, sorted by name, and notes on skipped or altered files. One error names all unusable files.

    With `only_names`, only those files are read, and only the first clip of each.
    """
    files, unused = find_dataset_files(directory, config, only_names)
    if not files:
        hint = "add images or videos, with captions such as fox.txt for fox.mp4"
        if config.objective == "diffusion-forcing":
            hint = "diffusion-forcing needs videos"
        raise InputError(f"{get_display_name(directory)} contains no clips; {hint}.")
    if config.first_frame or config.last_frame or config.references:
        tokenize_prompt_from_shapes("", [], checkpoint.processor)  # diffusers' lazy imports are not thread-safe
    reader = _FileReader(config, checkpoint, splits_videos=only_names is None)
    with ThreadPoolExecutor(_NUM_READER_THREADS, "h3-clips") as pool:
        local_results = list(pool.map(reader.read_content_or_errors, files[get_rank() :: get_world_size()]))
    results = [result for rank_results in all_gather_object(local_results) for result in rank_results]
    if errors := sorted(result for result in results if isinstance(result, str)):
        raise InputError(f"{len(errors)} of {len(files)} clips cannot be used: {' '.join(errors)}")
    contents = sorted((result for result in results if not isinstance(result, str)), key=lambda item: item.file.name)
    clips = sorted((clip for content in contents for clip in content.clips), key=lambda clip: clip.name)
    if (config.first_frame or config.last_frame) and all(clip.is_image for clip in clips):
        raise InputError(f"first_frame and last_frame need videos, and {get_display_name(directory)} has only images.")
    return clips, _build_notes(contents, unused, config)


class _FileReader:
    def __init__(self, config: TrainingConfig, checkpoint: Checkpoint, splits_videos: bool) -> None:
        self._config = config
        self._processor = checkpoint.processor
        self._splits_videos = splits_videos
        self._default_size = get_default_canvas(None, checkpoint.kind)

    def read_content_or_errors(self, file: DatasetFile) -> _FileContent | str:
        errors = []
        try:
            caption = file.read_caption(self._config.trigger)
        except InputError as error:
            caption = ""
            errors = [str(error)]
        try:
            content = self._read_content(file, caption)
        except InputError as error:
            errors.append(str(error))
        parent_name = file.name.rpartition("/")[0]
        return (f"In {parent_name}: " if parent_name else "") + " ".join(errors) if errors else content

    def _read_content(self, file: DatasetFile, caption: str) -> _FileContent:
        if self._config.is_distillation:
            width, height = self._config.canvas or self._default_size
            clips = [Clip(file.name, caption, ClipShape(self._config.num_frames, height, width))]
            num_unused_frames = 0
        else:
            clips, num_unused_frames = self._read_media(file, caption)
        conditioned = [self._add_conditions(clip, file) for clip in clips]
        warnings = tuple(warning for _, clip_warnings in conditioned for warning in clip_warnings)
        return _FileContent(file, [clip for clip, _ in conditioned], num_unused_frames, warnings)

    def _read_media(self, file: DatasetFile, caption: str) -> tuple[list[Clip], int]:
        """Decode everything that training will use, since the header does not reveal corruption later in the file."""
        media = probe_media(file.path)
        if media.kind != "video" and not (file.is_image and media.kind == "image"):  # an animation counts as a video
            raise InputError(f"{media.name} is not {'an image' if file.is_image else 'a video'}; remove it.")
        hashed_file = HashedFile.from_path(file.path)
        frame_ranges, num_unused_frames = ([range(1)], 0) if media.kind == "image" else self._split_video(media)
        width, height = self._get_size(media)
        clips = []
        for frames in frame_ranges:
            name = f"{file.name} at {frames.start / geometry.FPS:.2f} s" if frames.start else file.name
            clips.append(Clip(name, caption, ClipShape(len(frames), height, width), media, hashed_file, frames.start))
            clips[-1].read_frames(0, 1)  # raises if the color space cannot be converted
            clips[-1].read_waveform()
        return clips, num_unused_frames

    def _split_video(self, media: MediaInfo) -> tuple[list[range], int]:
        """Return the frames of each consecutive clip, and the number of frames after the last one."""
        clip_frames = self._config.num_frames
        num_frames = count_frames(media, sys.maxsize if self._splits_videos else clip_frames)
        if num_frames < MIN_FRAMES:
            raise InputError(f"{media.name} is under {MIN_FRAMES / geometry.FPS:.2f} s; use a longer clip.")
        frame_ranges = [
            range(start, start + geometry.round_frames_down(min(clip_frames, num_frames - start)))
            for start in range(0, num_frames - MIN_FRAMES + 1 if self._splits_videos else 1, clip_frames)
        ]
        return frame_ranges, num_frames - frame_ranges[-1].stop

    def _get_size(self, media: MediaInfo) -> Size:
        short_side, long_side = sorted(media.size)
        if self._config.canvas is None and (short_side < geometry.GRID or long_side > limits.MAX_ASPECT * short_side):
            size = "{}x{}".format(*media.size)
            raise InputError(f"{media.name} is {size}, too small or too narrow; crop it, or set canvas.")
        return self._config.canvas or shrink_to_area(media.size, self._default_size[0] * self._default_size[1])

    def _add_conditions(self, clip: Clip, file: DatasetFile) -> tuple[Clip, list[str]]:
        """Return `clip` with its conditions and its sequence length, and warnings."""
        config, shape = self._config, clip.shape
        if config.references is not None and not file.reference_paths:
            expected_name = f"{get_display_name(config.references)}/{get_display_name(file.path.stem)}.png"
            raise InputError(f"{get_display_name(file.path)} has no reference; add one, such as {expected_name}.")
        is_enabled: dict[Literal[0, -1], bool] = {0: config.first_frame, -1: config.last_frame}
        anchors = tuple(anchor for anchor in is_enabled if is_enabled[anchor] and not clip.is_image)
        max_frames = config.num_frames if clip.is_image else shape.num_frames
        requested = [Reference(path) for path in file.reference_paths]
        references = tuple(
            ReferenceFile(HashedFile.from_path(selection.info.path), selection, max_frames)
            for selection in select_references(requested, "match", (shape.width, shape.height))
        )
        clip = replace(clip, anchors=anchors, references=references)
        conditions, warnings = load_conditions(clip)
        if conditions:
            prompt_inputs = tokenize_caption(clip, conditions, self._processor, tokenize_prompt_from_shapes)
            num_prefix_tokens = len(prompt_inputs.token_ids) + sum(condition.num_tokens for condition in conditions)
        else:  # without the import of diffusers' pipeline, which takes seconds
            num_prefix_tokens = len(self._processor.tokenizer.tokenize(clip.caption))
        try:
            check_seq_len(seq_len := num_prefix_tokens + geometry.count_clip_tokens(*shape))
        except InputError:
            raise InputError(f"The sequence of {clip.name} is too long; choose a smaller canvas or duration.") from None
        return replace(clip, seq_len=seq_len), warnings


def _build_notes(contents: list[_FileContent], unused: list[str], config: TrainingConfig) -> list[str]:
    duration = f"{config.num_frames / geometry.FPS:.2f} s"
    media_files = [content.file for content in contents if not content.file.is_caption]
    decoded = [(content, content.clips[0], media) for content in contents if (media := content.clips[0].media)]
    videos = [content for content, _, media in decoded if media.kind == "video"]
    caption_counts = Counter(file.caption_paths for file in media_files if file.caption_paths)
    is_short = {content.file.name: content.clips[0].shape.num_frames < config.num_frames for content in videos}
    names_by_note = {
        "Distillation uses only the captions of": [file.name for file in media_files if config.is_distillation],
        "Used as prompts too, though they have no clip": [
            content.file.name for content in contents if content.file.is_caption and media_files
        ],
        "Each is used, with the caption that they share": [
            file.name for file in media_files if caption_counts[file.caption_paths] > 1
        ],
        "The trigger is the only caption of": [file.name for file in media_files if not file.has_caption],
        "No audio stream, so only the video is trained on": [
            content.file.name for content in videos if not content.clips[0].has_audio
        ],
        f"Cut into clips of up to {duration}": [
            f"{content.file.name} ({len(content.clips)})" for content in videos if len(content.clips) > 1
        ],
        "The last frames are not used": [
            content.file.name for content in videos if content.num_unused_frames and not is_short[content.file.name]
        ],
        f"Shorter than {duration}, so trimmed to the longest 17n + 5 frames": list(filter(is_short.get, is_short)),
        "Animated, but only the first frame is used": [
            clip.name for _, clip, media in decoded if media.is_animated and clip.is_image
        ],
        "Images, so trained on without keyframes": [
            clip.name for _, clip, _ in decoded if clip.is_image and (config.first_frame or config.last_frame)
        ],
        "Cropped by a tenth or more": [
            clip.name
            for _, clip, media in decoded
            if get_kept_fraction(media.size, (clip.shape.width, clip.shape.height)) <= 0.9
        ],
    }
    notes = [f"{note}: {format_names(names)}." for note, names in names_by_note.items() if names]
    if unused:  # in full, since nothing else would reveal that a file is missing from the run
        notes.insert(0, f"Not used, being neither a clip nor a clip's caption: {', '.join(unused)}.")
    return notes + list(dict.fromkeys(warning for content in contents for warning in content.warnings))


def format_names(names: Sequence[str]) -> str:
    """Join the first few `names`, followed by the count of the rest."""
    num_omitted = len(names) - _MAX_NAMES_PER_NOTE
    return ", ".join(names[:_MAX_NAMES_PER_NOTE]) + (f" and {num_omitted} more" if num_omitted > 0 else "")
