"""Chooses a request's video decoder, and prepares the add-ons that it needs, so that none fails on the GPU."""

import logging
from dataclasses import replace

from h3_engine.errors import CheckpointError, InputError
from h3_engine.model.addons import AddonName
from h3_engine.plan.plans import ClipPlan
from h3_engine.planning.input_reader import DECODING_READER, InputReader
from h3_engine.sampling.params import SamplingParams
from h3_engine.settings import Settings
from h3_engine.weights.adaln_tables import download_published_table, load_table
from h3_engine.weights.addons import Addon, cache_addon, find_addon_source
from h3_engine.weights.checkpoint import Checkpoint

_DECODER_ADDONS: dict[str, AddonName] = {"light": "light_decoder", "tiny": "tiny_decoder"}

logger = logging.getLogger(__name__)


def is_addon_available(name: AddonName, checkpoint: Checkpoint, settings: Settings) -> bool:
    """Return whether `checkpoint` has a file for the add-on. It may not be downloaded yet."""
    return checkpoint.kind == "random" or find_addon_source(name, checkpoint, settings) is not None


def prepare_addon(name: AddonName, checkpoint: Checkpoint, settings: Settings, reader: InputReader) -> Addon:
    """Download and convert the add-on, unless `reader` reads only headers."""
    if checkpoint.kind == "random":
        return Addon(name)
    if (source := find_addon_source(name, checkpoint, settings)) is None:
        raise InputError(
            f"{checkpoint.name} has no {name.replace('_', ' ')}, since the published one is for MiniMax-H3's latents; "
            f"do without it, or set H3_{name.upper()}_FILE.",
            param="upscale" if name == "upscaler" else "decoder",
        )
    return cache_addon(name, source, checkpoint, settings) if reader.reads_content else Addon(name)


def prepare_decoder(decoder: str, checkpoint: Checkpoint, settings: Settings, reader: InputReader) -> Addon | None:
    """Return the add-on for a value of `Request.decoder`, or None for the released decoder."""
    return None if decoder == "full" else prepare_addon(_DECODER_ADDONS[decoder], checkpoint, settings, reader)


def prepare_preview_decoder(checkpoint: Checkpoint, settings: Settings) -> Addon | None:
    """Return the tiny decoder, or None if it does not apply or cannot be downloaded."""
    if not is_addon_available("tiny_decoder", checkpoint, settings):
        return None
    try:
        return prepare_addon("tiny_decoder", checkpoint, settings, DECODING_READER)
    except CheckpointError as error:
        logger.warning("Previews use a color map in place of the tiny decoder: %s", error)
        return None


def attach_decoder(plan: ClipPlan, checkpoint: Checkpoint, settings: Settings, reader: InputReader) -> ClipPlan:
    """Give every task the request's decoder or else the preset's, which falls back to the released one."""
    if not any(task.workload.decodes_video for task in plan.tasks):
        return plan
    warnings: tuple[str, ...] = ()
    if plan.request.decoder is not None:
        decoder = prepare_decoder(plan.request.decoder, checkpoint, settings, reader)
    elif plan.sampling.decoder != "pixel_head":
        try:
            decoder = prepare_decoder(plan.sampling.decoder, checkpoint, settings, reader)
        except (InputError, CheckpointError) as error:
            decoder = None
            warnings = (f"The full decoder is used in place of the preset's: {error}",)
    else:
        decoder = _prepare_pixel_head(plan.sampling, checkpoint, settings, reader)
    tasks = tuple(replace(task, decoder=decoder) for task in plan.tasks)
    return replace(plan, tasks=tasks, warnings=plan.warnings + warnings)


def _prepare_pixel_head(
    sampling: SamplingParams, checkpoint: Checkpoint, settings: Settings, reader: InputReader
) -> Addon:
    if checkpoint.kind == "random" or not reader.reads_content:
        return Addon("pixel_head")
    if (lora := next((lora for lora in sampling.active_loras if lora.preset), None)) is None:
        raise InputError(f"The {sampling.preset} preset has no lora to take its pixel head from; name one.")
    time_table = load_table(download_published_table("transformer", settings))
    return cache_addon("pixel_head", lora.adapter.path, checkpoint, settings, {"time_table": time_table})
