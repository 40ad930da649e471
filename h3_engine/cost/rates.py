"""Calibrated rates, in seconds per unit of work, and their stored form."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from h3_engine.cost.work import STAGE_COUNTERS
from h3_engine.settings import Settings
from h3_engine.utils.atomic_files import read_checked_json, write_checked_json
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.weights.checkpoint import Checkpoint

VERSION = 1
_MAX_RATE, _MAX_SM_COUNT = 1e6, 10_000  # a stored value above these is corrupt


@dataclass(frozen=True)
class Rates:
    """The field names are the keys of the stored JSON."""

    seconds: dict[str, float]  # per unit of each counter in STAGE_COUNTERS
    processors: int  # the SM count of the GPU, or MIG slice, that they were measured on
    version: int = VERSION


def get_sm_count(device: str | torch.device) -> int:
    return torch.cuda.get_device_properties().multi_processor_count if torch.device(device).type == "cuda" else 1


def save_rates(rates: Rates, checkpoint: Checkpoint, settings: Settings, compiled: bool) -> None:
    write_checked_json(_get_rates_path(checkpoint, settings, compiled), asdict(rates))


def load_rates(checkpoint: Checkpoint, settings: Settings, compiled: bool) -> Rates | None:
    """Return the rates that were saved for this GPU architecture, model size and precision, if any."""
    with suppress(OSError, ValueError):
        return parse_rates(read_checked_json(_get_rates_path(checkpoint, settings, compiled)))
    return None


def parse_rates(stored: Any) -> Rates | None:
    """Return None for corrupt rates, and for those of another version, whose counters differ."""
    with suppress(TypeError, KeyError):
        rates = Rates(**stored)
        in_range = all(0 <= rates.seconds[name] < _MAX_RATE for names in STAGE_COUNTERS.values() for name in names)
        if in_range and stored["version"] == VERSION and rates.processors in range(1, _MAX_SM_COUNT):
            return rates
    return None


def _get_rates_path(checkpoint: Checkpoint, settings: Settings, compiled: bool) -> Path:
    capability = torch.cuda.get_device_capability() if settings.device == "cuda" else "cpu"
    config = checkpoint.transformer_config
    sizes = [config[name] for name in ("num_layers", "hidden_size", "ffn_dim", "num_attention_heads")]
    return settings.cache / "rates" / f"{compute_digest([capability, sizes, settings.quant, compiled])}.json"
