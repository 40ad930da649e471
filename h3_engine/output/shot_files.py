"""Writes each shot of a storyboard as an mp4 and a thumbnail of its own, while the film is written."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

from h3_engine.errors import GenerationError
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.media.mp4_metadata import make_clip_settings
from h3_engine.media.raw_frames import convert_to_image
from h3_engine.plan.plans import ClipPlan, ShotSpec
from h3_engine.schema.events import DecodedAudio, DecodedFrames, Event, TaskFinished
from h3_engine.utils.atomic_files import translate_write_errors

_THUMBNAIL_SIZE = (480, 480)  # the bounding box


def get_shot_file_names(number: int) -> dict[str, str]:
    return {"video": f"shot-{number}.mp4", "thumbnail": f"shot-{number}.jpg"}


def write_shot_files(
    plan: ClipPlan, events: Generator[Event, None, None], directory: Path
) -> Generator[Event, None, None]:
    """Yield `events` unchanged. A shot's files are complete before its last event is yielded."""
    with closing(events):
        for number, shot in enumerate(plan.shots, 1):
            paths = {kind: directory / name for kind, name in get_shot_file_names(number).items()}
            yield (yield from _write_shot(plan, shot, events, paths["video"], paths["thumbnail"]))
        yield from events


def _write_shot(
    plan: ClipPlan, shot: ShotSpec, events: Iterator[Event], video_path: Path, thumbnail_path: Path
) -> Generator[Event, None, TaskFinished]:
    """Yield the shot's events, and return its last one."""
    task = plan.tasks[shot.task_range.start]
    size = (plan.output.width, plan.output.height)
    request = replace(shot.request, output_duration=None) if shot.transition == "continue" else shot.request
    settings = make_clip_settings(request, size, task.seed, task.sampling.preset, task.sampling.steps)
    task_numbers = count(1)
    with Mp4Writer(video_path, *size, shot.num_frames, settings) as writer:
        for event in events:
            match event:
                case DecodedAudio():
                    writer.add_audio(event.waveform)
                case DecodedFrames():
                    if 0 <= (middle_index := shot.num_frames // 2 - writer.num_frames_added) < len(event.yuv):
                        image = convert_to_image(event.yuv[middle_index])
                        image.thumbnail(_THUMBNAIL_SIZE)
                        with translate_write_errors(thumbnail_path):
                            image.save(thumbnail_path, quality=85)
                    writer.add_frames(event.yuv)
                case TaskFinished() if next(task_numbers) == len(shot.task_range):
                    return event
            yield event
        raise GenerationError("The run ended before its shot was complete; try again.")
