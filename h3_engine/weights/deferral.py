"""Which of a checkpoint's transformers are converted only when a run first needs them."""

from h3_engine.model.registry import TRANSFORMER_NAMES
from h3_engine.settings import Settings
from h3_engine.weights.checkpoint import Checkpoint


def converts_on_demand(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Return whether a run may convert what it needs. On a Space it may not: its GPU time is reserved in advance."""
    return checkpoint.kind in ("released", "custom") and not settings.is_space


def get_primary_transformer(checkpoint: Checkpoint) -> str:
    """Return the transformer to convert at startup: FL2VA, unless Ref2VA is the only one, or the only local file."""
    is_ref2va = "transformer" not in checkpoint.configs or _list_local_transformers(checkpoint) == ["transformer_ref"]
    return "transformer_ref" if is_ref2va else "transformer"


def get_deferred_components(checkpoint: Checkpoint, settings: Settings) -> list[str]:
    """Return the transformer other than `get_primary_transformer`, if it may be converted later."""
    if not converts_on_demand(checkpoint, settings) or not checkpoint.configs.keys() >= set(TRANSFORMER_NAMES):
        return []
    return [name for name in TRANSFORMER_NAMES if name != get_primary_transformer(checkpoint)]


def get_unrequested_components(checkpoint: Checkpoint, settings: Settings) -> list[str]:
    """Return what `h3 convert` omits: if one transformer is a local single file, the other is not downloaded."""
    return get_deferred_components(checkpoint, settings) if len(_list_local_transformers(checkpoint)) == 1 else []


def _list_local_transformers(checkpoint: Checkpoint) -> list[str]:
    return [name for name in TRANSFORMER_NAMES if name in checkpoint.files and checkpoint.get_pin(name) is None]
