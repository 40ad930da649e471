"""Finds a dataset's images and videos in any directory layout, and pairs each with its caption and its references."""

import csv
import io
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from h3_engine.errors import InputError
from h3_engine.schema.validators import validate_prompt
from h3_engine.utils.paths import get_display_name
from h3_train.config import TrainingConfig, read_text_file

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".wmv")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".gif")
RUN_MANIFEST_NAME, RUN_LOSSES_NAME = "run.json", "losses.jsonl"  # a directory with both is a run's
TRIGGER_PLACEHOLDER = "[trigger]"
_CAPTION_SUFFIXES = (".txt", ".caption")
_TABLE_NAMES = ("metadata.csv", "metadata.jsonl")
_PATH_COLUMNS = ("file_name", "video", "image", "video_path", "image_path", "media_path", "path")
_CAPTION_COLUMNS = ("caption", "prompt", "text")
_MAX_TABLE_BYTES = 2**27
_MASK_PATH = re.compile(r"(^|/)masks?/|-masklabel\.\w+$", re.IGNORECASE)  # other trainers' loss masks


@dataclass(frozen=True)
class DatasetFile:
    """An image or a video or, in distillation, a caption without either."""

    path: Path
    name: str  # relative to the dataset
    caption_paths: tuple[Path, ...] = ()
    table_caption: str | None = None  # from a metadata file
    reference_paths: tuple[Path, ...] = ()
    is_literal: bool = False  # in a run of format 1, TRIGGER_PLACEHOLDER is ordinary text

    @property
    def is_image(self) -> bool:
        return self.path.suffix.lower() in IMAGE_SUFFIXES

    @property
    def is_caption(self) -> bool:
        return self.path.suffix.lower() in _CAPTION_SUFFIXES

    @property
    def has_caption(self) -> bool:
        return bool(self.caption_paths or self.table_caption)

    def read_caption(self, trigger: str | None) -> str:
        """Return the caption. `trigger` replaces its placeholder, precedes a caption without it, or is the caption."""
        if len(self.caption_paths) > 1:
            names = " and ".join(map(get_display_name, self.caption_paths))
            raise InputError(f"{names} are captions of one clip; keep one.")
        if not (self.has_caption or trigger):
            expected_name = get_display_name(f"{self.path.stem}.txt")
            raise InputError(f"{self.path.name} has no caption; describe it in {expected_name}, or give --trigger.")
        if self.caption_paths:
            text = read_text_file(self.caption_paths[0])
            label = get_display_name(self.caption_paths[0])
        else:
            text = self.table_caption or ""
            label = f"The caption of {get_display_name(self.path)}"
        if trigger:
            text = text.replace(TRIGGER_PLACEHOLDER, trigger)
            if not re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", text):
                text = f"{trigger}, {text}" if text else trigger
        elif TRIGGER_PLACEHOLDER in text and not self.is_literal:
            raise InputError(f"{label} contains {TRIGGER_PLACEHOLDER}; give --trigger, the word that replaces it.")
        return validate_prompt(text, label)


def find_dataset_files(
    directory: Path, config: TrainingConfig, only_names: Collection[str] | None = None
) -> tuple[list[DatasetFile], list[str]]:
    """Return the files to train on, and the names of all others. With `only_names`, all others count as unused."""

    def is_selected(path: Path) -> bool:
        return only_names is None or _get_relative_name(path, directory) in only_names

    media_suffixes = VIDEO_SUFFIXES + (() if config.objective == "diffusion-forcing" else IMAGE_SUFFIXES)
    paths = list(_iter_files(directory, excluded=config.references))
    media_paths = [
        path
        for path in paths
        if path.suffix.lower() in media_suffixes
        and is_selected(path)
        and not _MASK_PATH.search(path.relative_to(directory).as_posix())
    ]
    caption_paths = [path for path in paths if path.suffix.lower() in _CAPTION_SUFFIXES]
    table_paths = [path for path in paths if path.name.lower() in _TABLE_NAMES and only_names is None]
    table_captions = _merge_tables(table_paths)
    captions = _pair_captions(media_paths, caption_paths if only_names is None else _keep_text_files(caption_paths))
    references, unused_references = _pair_references(media_paths, directory, config.references)

    files = [
        DatasetFile(
            path,
            _get_relative_name(path, directory),
            captions[path],
            table_captions.get(path.resolve()),
            references[path],
            is_literal=only_names is not None,
        )
        for path in media_paths
    ]
    used = {*media_paths, *table_paths, *(path for file in files for path in file.caption_paths)}
    if config.is_distillation:  # the student generates its own clips, so a caption suffices
        prompts = [path for path in caption_paths if path not in used and is_selected(path)]
        files += [
            DatasetFile(path, _get_relative_name(path, directory), (path,), is_literal=only_names is not None)
            for path in prompts
        ]
        used.update(prompts)
    unused = [path for path in paths if path not in used and path.suffix.lower() != ".toml"]
    unused += table_captions.keys() - {path.resolve() for path in paths}
    return files, sorted({_get_relative_name(path, directory) for path in (*unused, *unused_references)})


def _merge_tables(table_paths: Sequence[Path]) -> dict[Path, str]:
    """Return the captions by resolved path, since a table may name a file by an absolute path or through `..`."""
    captions: dict[Path, str] = {}
    for table_path in table_paths:
        for path, caption in _read_table(table_path):
            if captions.setdefault(path.resolve(), caption) != caption:
                names = get_display_name(table_path), get_display_name(path)
                raise InputError("{} gives {} a second, different caption; keep one.".format(*names))
    return captions


def _keep_text_files(caption_paths: Sequence[Path]) -> list[Path]:
    return [path for path in caption_paths if path.suffix.lower() == ".txt"]


def _get_relative_name(path: Path, directory: Path) -> str:
    return "/".join(map(get_display_name, Path(os.path.relpath(path, directory)).parts))


def _iter_files(directory: Path, excluded: Path | None = None) -> Iterator[Path]:
    """Yield every file below `directory`, except hidden ones and those in `excluded` or in a run's directory."""
    visited = set() if excluded is None else {excluded.resolve()}  # a symbolic link may form a cycle

    def raise_input_error(error: OSError) -> None:
        name = get_display_name(error.filename)
        raise InputError(f"{name} cannot be read ({error.strerror}); give a directory of clips.")

    for parent, subdirectories, names in os.walk(directory, onerror=raise_input_error, followlinks=True):
        path = Path(parent)
        if path.resolve() in visited or (path != directory and {RUN_MANIFEST_NAME, RUN_LOSSES_NAME} <= set(names)):
            subdirectories.clear()
            continue
        visited.add(path.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (path / name for name in sorted(names) if not name.startswith("."))


def _pair_captions(media_paths: Sequence[Path], caption_paths: Sequence[Path]) -> dict[Path, tuple[Path, ...]]:
    """A caption is fox.txt or fox.mp4.txt beside fox.mp4 or, if only one file can be meant, in another directory."""
    by_stem: dict[Path, tuple[Path, ...]] = defaultdict(tuple)
    for path in caption_paths:
        by_stem[path.with_suffix("")] += (path,)
    captions = {path: by_stem[path.with_suffix("")] or by_stem[path] for path in media_paths}
    paired = {path for paths in captions.values() for path in paths}
    unpaired: dict[str, tuple[Path, ...]] = defaultdict(tuple)
    for path in caption_paths:
        if path not in paired:
            unpaired[path.stem] += (path,)
    stem_counts = Counter(path.stem for path in media_paths if not captions[path])
    return {
        path: paths or (unpaired[path.stem] if stem_counts[path.stem] == 1 else ()) for path, paths in captions.items()
    }


def _read_table(path: Path) -> list[tuple[Path, str]]:
    """Return the (file, caption) rows of a CSV or JSON Lines file."""
    text = read_text_file(path, _MAX_TABLE_BYTES)
    try:
        if path.suffix.lower() == ".csv":
            rows = list(csv.DictReader(io.StringIO(text)))
        else:
            rows = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (csv.Error, ValueError, RecursionError) as error:
        raise InputError(f"{path.name} cannot be parsed ({error}); correct or remove it.") from None

    def get_cell(row: object, row_number: int, columns: Sequence[str]) -> str:
        for column in columns:
            if isinstance(row, dict) and isinstance(row.get(column), str):
                return row[column].strip()
        raise InputError(f"Row {row_number} of {path.name} has none of {', '.join(columns)}; correct or remove it.")

    return [
        (path.parent / get_cell(row, number, _PATH_COLUMNS).replace("\\", "/"), get_cell(row, number, _CAPTION_COLUMNS))
        for number, row in enumerate(rows, 1)
    ]


def _pair_references(
    media_paths: Sequence[Path], directory: Path, reference_directory: Path | None
) -> tuple[dict[Path, tuple[Path, ...]], list[Path]]:
    """Return each file's references and the unpaired ones. Those of fox.mp4 are fox.*, then fox_1.*, fox_2.* and so on.

    A reference is at the same relative path as its file or, if no other file has that stem, at the top level.
    """
    references: dict[Path, tuple[Path, ...]] = defaultdict(tuple)
    if reference_directory is None:
        return references, []
    files_by_stem = defaultdict(list)
    stem_counts = Counter(path.stem for path in media_paths)
    for path in media_paths:
        stem = path.relative_to(directory).with_suffix("")
        for key in {stem, Path(stem.name) if stem_counts[stem.name] == 1 else stem}:
            files_by_stem[key].append(path)
    numbered, unpaired = [], []
    for path in _iter_files(reference_directory):
        stem = path.relative_to(reference_directory).with_suffix("")
        number = -1
        if stem not in files_by_stem and (match := re.fullmatch(r"(.+)_(\d{1,4})", stem.name)):
            stem, number = stem.parent / match[1], int(match[2])
        if stem in files_by_stem and path.suffix.lower() not in _CAPTION_SUFFIXES:
            numbered += [(number, path, media_path) for media_path in files_by_stem[stem]]
        else:
            unpaired.append(path)
    for _, path, media_path in sorted(numbered):
        references[media_path] += (path,)
    return references, unpaired
