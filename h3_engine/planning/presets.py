"""Resolves a request's preset to sampling parameters and LoRAs."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from h3_engine.errors import CheckpointError, InputError
from h3_engine.lora.loader import read_adapter, targets_time_embedder
from h3_engine.lora.sources import is_hub_id, resolve_preset_lora
from h3_engine.lora.types import ActiveLora, Adapter
from h3_engine.plan.workload import get_transformer_name
from h3_engine.planning.loras import build_lora_set, read_loras
from h3_engine.planning.preset_file import BUILT_IN_FILE, Preset, read_preset_file
from h3_engine.planning.schedule import check_schedule, trim_schedule_to_strength
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.constraints import validate_request
from h3_engine.schema.request import Request
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.schema.validators import make_value_error
from h3_engine.settings import Settings
from h3_engine.utils.paths import get_display_name
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.folds import FoldRequest
from h3_engine.weights.lora_folds import make_fold_request
from h3_engine.weights.miniature import PRESETS_FILE, STREAM_LORA_FILE

MAX_TURBO_STEPS = 12  # a request for more steps that names no preset gets the undistilled weights
_RESTYLE_FALLBACK_STEPS = 8  # from a sigma of 0.8 or less, they are closer together than quality's 30
_FEW_STEP_FIELDS = ("steps", "video_shift", "audio_shift", "sampler")  # a few-step LoRA's header sets these

Presets = Mapping[str, Mapping[str, Preset]]  # by name, then by transformer

logger = logging.getLogger(__name__)


def load_presets(settings: Settings, checkpoint: Checkpoint | None = None) -> Presets:
    """Return the built-in presets, overridden by the miniature's and then by those of H3_PRESETS."""
    paths = (BUILT_IN_FILE, checkpoint and _find_miniature_file(checkpoint, PRESETS_FILE), settings.presets)
    return {name: variants for path in paths if path for name, variants in read_preset_file(path).items()}


def get_preset_names(checkpoint: Checkpoint, settings: Settings) -> tuple[str, ...]:
    """Return the presets that `checkpoint` can run, the default first."""

    def is_supported(transformer: str, preset: Preset) -> bool:
        needs_released_size = preset.is_built_in and preset.lora is not None
        return transformer in checkpoint.configs and not (needs_released_size and checkpoint.kind == "miniature")

    presets = load_presets(settings, checkpoint)
    names = [name for name, variants in presets.items() if any(is_supported(*item) for item in variants.items())]
    return tuple(sorted(names, key=lambda name: name != _get_default_name(checkpoint, None)))


def get_preset_summaries(checkpoint: Checkpoint, settings: Settings) -> dict[str, str]:
    """Return a line on what each of `get_preset_names` gives up. It is empty for a preset without a summary."""
    presets = load_presets(settings, checkpoint)
    return {
        name: next((preset.summary for preset in presets[name].values() if preset.summary), "")
        for name in get_preset_names(checkpoint, settings)
    }


def resolve_sampling(
    request: Request,
    checkpoint: Checkpoint,
    settings: Settings,
    weights_loaded: bool = False,
    *,
    is_summary: bool = False,
    needs_latents: bool = False,
) -> SamplingParams:
    """Apply the request's overrides to its preset. Downloads and checks every LoRA, so none fails on the GPU.

    With `is_summary`, the LoRA of a preset without `preload` is not downloaded. With `needs_latents`, the video
    continues or edits latents, or is continued, which a pixel head cannot decode.
    """
    request = validate_request(request)
    if request.attention == "sparse" and not settings.quant.is_quantized:
        raise make_value_error("attention", "sparse", f"H3_QUANT={settings.quant} has only dense attention; use int8")
    presets = load_presets(settings, checkpoint)
    if request.preset is not None and request.preset not in presets:
        choices = ", ".join(get_preset_names(checkpoint, settings))
        raise make_value_error("preset", request.preset, f"choose one of {choices}")
    transformer = _select_transformer(request, checkpoint)
    loras = read_loras(request.loras, transformer, checkpoint, settings)
    adapters = [lora.adapter for lora in loras if lora.strength]
    preset = _select_preset(request, presets, adapters, transformer, checkpoint)
    few_step_config = next((adapter.few_step_config for adapter in adapters if adapter.few_step_config), None)
    preset, warnings = _adapt_preset(request, preset, few_step_config, needs_latents)
    sampling = _make_preset_params(preset, checkpoint).apply_request(request).apply_precision(settings.quant)
    sampling = replace(sampling, warnings=warnings)

    # A restyle starts at sigma `strength`, and a distilled model has been trained on only a few sigmas.
    is_distilled = (preset.lora is not None or few_step_config is not None) and preset.steps <= MAX_TURBO_STEPS
    if request.strength is not None and request.strength < 1 and (is_distilled or preset.sigmas):
        if (trimmed_sampling := trim_schedule_to_strength(sampling, request.strength)) is None:
            can_fall_back = few_step_config is None and preset.name != "quality"
            request, warning = _make_restyle_fallback(request, preset, can_fall_back)
            sampling = resolve_sampling(
                request, checkpoint, settings, weights_loaded, is_summary=is_summary, needs_latents=needs_latents
            )
            return replace(sampling, warnings=(warning,))
        sampling = trimmed_sampling

    if preset.lora is not None:
        if is_summary and not preset.preload and _resolve_file(preset, settings, download=False) is None:
            sampling = replace(sampling, has_pending_lora=True)
        else:
            loras = _prepend_preset_lora(load_preset_lora(preset, transformer, checkpoint, settings), loras)
    return replace(sampling, loras=build_lora_set(loras, transformer, checkpoint, settings, weights_loaded))


def _select_transformer(request: Request, checkpoint: Checkpoint) -> str:
    transformer = get_transformer_name("ref2va" if request.references else "fl2va")
    if transformer not in checkpoint.configs:
        raise InputError(f"{checkpoint.name} has no {transformer}, which {_describe_request_kind(request)} needs.")
    return transformer


def _adapt_preset(
    request: Request, preset: Preset, few_step_config: StreamConfig | None, needs_latents: bool
) -> tuple[Preset, tuple[str, ...]]:
    """Return `preset` with the schedule of the request's distilled LoRA and a decoder that fits, and warnings."""
    if preset.lora is None and few_step_config:
        overrides = {field: getattr(few_step_config, field) for field in _FEW_STEP_FIELDS}
        preset = replace(preset, **overrides, sigmas=None, computed_steps=None)
    warnings: tuple[str, ...] = ()
    if preset.decoder == "pixel_head" and (needs_latents or request.decoder is not None):
        preset, warnings = _replace_pixel_head(request, preset)
    check_schedule(request, preset)
    return preset, warnings


def _select_preset(
    request: Request, presets: Presets, adapters: Sequence[Adapter], transformer: str, checkpoint: Checkpoint
) -> Preset:
    """Return the preset that the request names, or else the default for its `steps`, `step_cache` and `adapters`."""
    if request.preset is not None:
        name = request.preset
    elif request.step_cache or any(adapter.few_step_config or adapter.stream_config for adapter in adapters):
        name = "quality"  # the step cache and distilled LoRAs need the base weights, without turbo's LoRA
    else:
        name = _get_default_name(checkpoint, request.steps)
    if (preset := presets[name].get(transformer)) is None:
        message = f"The {name} preset is not defined for {_describe_request_kind(request)}; choose another."
        raise InputError(message, param="preset")
    if preset.lora is not None and preset.is_built_in and _find_miniature_file(checkpoint, PRESETS_FILE):
        raise InputError(f"The {name} preset's LoRA is for MiniMax-H3, and does not fit the miniature; choose another.")
    return preset


def _describe_request_kind(request: Request) -> str:
    return f"a request {'with' if request.references else 'without'} references"


def _replace_pixel_head(request: Request, preset: Preset) -> tuple[Preset, tuple[str, ...]]:
    """Return `preset` for a decoder of latents, and a warning unless the request makes the change expected."""
    # A pixel head's adapter is not trained to end in clean latents: after 2 steps, they are reported to be blocky.
    if preset.latent_lora is not None:
        preset = replace(preset, lora=preset.latent_lora, sha256=None)
    warning = "The full decoder is used, since the pixel head decodes no long video, extension or edit."
    is_expected = request.decoder is not None or request.new_sound
    return replace(preset, decoder="full"), () if is_expected else (warning,)


def _make_restyle_fallback(request: Request, preset: Preset, can_fall_back: bool) -> tuple[Request, str]:
    """For a `strength` below every sigma of `preset`, return the request on the undistilled weights, and a warning."""
    problem = f"strength {request.strength:g} is under every noise level that"
    if not can_fall_back:
        raise InputError(f"{problem} the LoRA was distilled for; raise it, or remove the LoRA.", param="strength")
    steps = max(request.steps or 0, _RESTYLE_FALLBACK_STEPS)
    fallback_request = replace(request, preset="quality", steps=steps, step_cache=False)
    return (
        fallback_request,
        f"The quality preset is used with {steps} steps, since {problem} {preset.name} was trained on.",
    )


def _prepend_preset_lora(preset_lora: ActiveLora, loras: list[ActiveLora]) -> list[ActiveLora]:
    for lora in loras:
        if lora.adapter.sha256 == preset_lora.adapter.sha256:
            raise InputError(
                f"{lora.name} is the LoRA that the {preset_lora.preset} preset applies already; remove it, or choose "
                "quality."
            )
    return [preset_lora, *loras]


def _make_preset_params(preset: Preset, checkpoint: Checkpoint) -> SamplingParams:
    return SamplingParams(
        preset=preset.name,
        steps=preset.steps,
        video_shift=preset.video_shift or checkpoint.video_shift,
        audio_shift=preset.audio_shift or checkpoint.audio_shift,
        sparse=preset.attention == "sparse",
        keep_ratio=preset.keep_ratio,
        dense_steps=preset.dense_steps,
        sampler=preset.sampler,
        decoder=preset.decoder,
        sigmas=preset.sigmas,
        computed_steps=preset.computed_steps,
        bf16_keyframes=preset.bf16_keyframes,
    )


def get_stream_preset(checkpoint: Checkpoint, settings: Settings) -> Preset | None:
    """Wrap the default causal LoRA in a preset, so that it is downloaded and folded like any preset's LoRA.

    Only `lora` is used: a stream's sampling parameters come from the LoRA's header.
    """
    if not (source := settings.stream_lora or str(_find_miniature_file(checkpoint, STREAM_LORA_FILE) or "")):
        return None
    return Preset(name="stream", lora=source if is_hub_id(source) else Path(source).expanduser())


def load_preset_lora(preset: Preset, transformer: str, checkpoint: Checkpoint, settings: Settings) -> ActiveLora:
    assert preset.lora is not None
    name = str(preset.lora) if is_hub_id(preset.lora) else get_display_name(preset.lora)
    try:
        if (path := _resolve_file(preset, settings)) is None:
            raise InputError(f"The download of {name} is gone; delete loras-v1/presets in H3_CACHE.")
        adapter = read_adapter(
            path, transformer, checkpoint.configs[transformer], preset.alpha, allow_replacements=True
        )
        if preset.sha256 not in (None, adapter.sha256):
            raise InputError(
                f"{name} has the SHA-256 {adapter.sha256}, and the preset expects {preset.sha256}; correct the preset, "
                "or delete loras-v1/presets in H3_CACHE to download it again."
            )
        if adapter.replacements and (transformer != "transformer" or preset.scale != 1):
            raise InputError(f"{name} replaces whole tensors, so it runs only at scale 1 and without references.")
    except InputError as error:
        raise CheckpointError(f"The {preset.name} preset cannot run without its LoRA: {error}") from error
    return ActiveLora(name, adapter, preset.scale, preset.name)


def _resolve_file(preset: Preset, settings: Settings, download: bool = True) -> Path | None:
    assert preset.lora is not None
    return resolve_preset_lora(preset.lora, settings, download, preset.revision)


def get_required_folds(checkpoint: Checkpoint, settings: Settings, omitted: Collection[str] = ()) -> list[FoldRequest]:
    """Return the AdaLN folds for the presets whose LoRA changes the time embedder, except for transformers `omitted`.

    Downloads the LoRAs with `preload` to find out, the built-in ones only for the released checkpoint. A LoRA that is
    unavailable is skipped: a request for its preset retries the download and reports the error.
    """
    presets = [item for variants in load_presets(settings, checkpoint).values() for item in variants.items()]
    if stream_preset := get_stream_preset(checkpoint, settings):
        presets.append(("transformer", stream_preset))
    requests = {}
    for transformer, preset in presets:
        if preset.lora is None or transformer not in checkpoint.configs.keys() - omitted or checkpoint.kind == "random":
            continue
        try:
            download = preset.preload and (checkpoint.kind == "released" or not preset.is_built_in)
            path = _resolve_file(preset, settings, download)
            if path is not None and targets_time_embedder(path):
                adapter = read_adapter(path, transformer, checkpoint.configs[transformer], preset.alpha)
                if request := make_fold_request(adapter, transformer):
                    requests[transformer, request.digest] = request
        except InputError as error:
            logger.warning("The %s preset cannot be used for now: %s", preset.name, error)
    return list(requests.values())


def _find_miniature_file(checkpoint: Checkpoint, name: str) -> Path | None:
    path = checkpoint.directory / name
    return path if checkpoint.kind == "miniature" and path.exists() else None


def _get_default_name(checkpoint: Checkpoint, steps: int | None) -> str:
    return "turbo" if checkpoint.kind == "released" and (steps or 0) <= MAX_TURBO_STEPS else "quality"
