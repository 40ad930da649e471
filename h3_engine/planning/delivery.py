"""Plans what happens to the generated video on its way into the mp4: its exact size and length, and its music."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import CHUNK_FRAMES, FPS, SAMPLE_RATE, SAMPLES_PER_LATENT, count_audio_samples
from h3_engine.media.mixing import apply_fades, slice_waveform, to_amplitude
from h3_engine.plan.plans import ClipPlan, Delivery
from h3_engine.planning.input_reader import InputReader
from h3_engine.planning.preflight import probe_audio
from h3_engine.planning.soundtrack import read_base_settings
from h3_engine.schema.resolution import Size, get_crop_warnings, parse_canvas, parse_named_size, parse_output_size
from h3_engine.utils.paths import get_display_name

_MUSIC_FADE_SECONDS = (0.25, 1.5)  # in, out
_SPLICE_FADE_SECONDS = 0.01  # where a retake's music meets the music of its source


def add_delivery(plan: ClipPlan, reader: InputReader) -> ClipPlan:
    size, size_warnings = _resolve_size(plan)
    num_frames, length_warnings = _resolve_length(plan)
    music, music_warnings = _load_music(plan, num_frames or plan.output.num_frames, reader)
    output = replace(plan.output, delivery=Delivery(size, num_frames, music))
    if size is not None:  # the mp4's settings store the canvas in pixels, which no longer implies the size
        plan = replace(plan, request=replace(plan.request, output_size="{}x{}".format(*size)))
    return replace(plan, output=output, warnings=(*plan.warnings, *size_warnings, *length_warnings, *music_warnings))


def _resolve_size(plan: ClipPlan) -> tuple[Size | None, list[str]]:
    """Return the mp4's size, or None if it is the generated size, and warnings."""
    request, generated_size = plan.request, (plan.output.width, plan.output.height)
    size = None
    if request.output_size is not None:
        size = parse_output_size(request.output_size)
    elif request.canvas is not None and (named_size := parse_named_size(request.canvas)):
        scale = generated_size[0] // parse_canvas(request.canvas)[0][0]  # 2 after upscaling
        size = named_size[0] * scale, named_size[1] * scale
    if size is None or size == generated_size:
        return None, []
    if (source := plan.tasks[0].upscale_source) and source.frames is not None:
        return size, []  # this crop removes padding; `load_timeline_inputs` warns if it also cuts the source
    return size, get_crop_warnings("The {}x{} video".format(*generated_size), generated_size, size)


def _resolve_length(plan: ClipPlan) -> tuple[int | None, list[str]]:
    """Return the mp4's frame count, or None if no frame is cut, and warnings."""
    if (seconds := plan.request.output_duration) is None:
        return None, []
    num_frames = round(seconds * FPS)
    num_generated_frames = plan.output.num_frames
    warnings = []
    if num_frames > num_generated_frames:  # anything but a source is generated long enough
        message = f"output_duration is {seconds:g} s, and source lasts {num_generated_frames / FPS:.2f} s; give less."
        raise InputError(message, param="output_duration")
    if abs(num_frames / FPS - seconds) > 0.005:
        warnings.append(f"output_duration became {num_frames / FPS:.3f} s, a whole number of frames at {FPS} fps.")
    if num_generated_frames - num_frames > CHUNK_FRAMES:
        warnings.append(f"output_duration cuts the last {(num_generated_frames - num_frames) / FPS:.2f} s of the clip.")
    return (num_frames if num_frames < num_generated_frames else None), warnings


def _load_music(plan: ClipPlan, num_frames: int, reader: InputReader) -> tuple[np.ndarray | None, list[str]]:
    """Return the music on the mp4's timeline, with its gain and fades applied, and warnings."""
    request = plan.request
    num_samples = count_audio_samples(num_frames)
    base_name = get_display_name(request.extend or request.source or "")
    base_has_music = read_base_settings(request).get("music")
    # The music in a video cannot be separated from it, so more is added only where the audio is replaced.
    samples = _get_replaced_samples(plan, num_samples) if base_has_music else range(num_samples)
    if request.music is None:
        warning = f"{base_name} has music, which the new audio lacks; give it again as music."
        return None, [warning] if base_has_music and samples else []
    if not samples:
        return None, [f"music is not mixed again, since the audio of {base_name} has music already and is kept."]

    info = probe_audio("music", Path(request.music))
    music, _ = reader.read_audio(info, request.music_start, num_samples)
    seconds, warnings = music.shape[1] / SAMPLE_RATE, []
    if seconds < limits.MIN_AUDIO_SECONDS:
        raise InputError(
            f"{info.name} has {seconds:.2f} s of audio after music_start, {request.music_start:g} s; "
            f"use music of {limits.MIN_AUDIO_SECONDS} s or more.",
            param="music",
        )
    if seconds < (num_frames - CHUNK_FRAMES) / FPS:
        warnings.append(f"The music {info.name} ends at {seconds:.2f} s, and the clip at {num_frames / FPS:.2f} s.")
    music = apply_fades(music, *_MUSIC_FADE_SECONDS) * np.float32(to_amplitude(request.music_gain))
    if len(samples) < num_samples:
        warnings.append(f"{base_name} has music already, so {info.name} is mixed only under the new audio.")
        # The music of a video to extend has faded out.
        fade_in_seconds = _MUSIC_FADE_SECONDS[0] if request.extend else _SPLICE_FADE_SECONDS
        music = apply_fades(music[:, samples.start : samples.stop], fade_in_seconds, _SPLICE_FADE_SECONDS)
        music = slice_waveform(music, -samples.start, samples.stop)
    return music, warnings


def _get_replaced_samples(plan: ClipPlan, num_samples: int) -> range:
    """Return the mp4's samples that are not copied from the video to extend or edit."""
    passthrough = plan.output.passthrough  # None after upscaling, which replaces every frame
    start = 0 if passthrough is None else count_audio_samples(passthrough.replaced_range.start)
    if plan.request.extend is not None:
        return range(start, num_samples)
    if plan.request.soundtrack is not None:
        return range(num_samples)
    audio = plan.tasks[0].soundtrack
    assert audio is not None
    latent_starts = start + np.flatnonzero(~audio.conditioning_mask) * SAMPLES_PER_LATENT
    if not latent_starts.size:
        return range(0)
    return range(int(latent_starts[0]), min(int(latent_starts[-1]) + SAMPLES_PER_LATENT, num_samples))
