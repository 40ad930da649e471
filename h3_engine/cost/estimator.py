"""Estimates the GPU seconds of a request.

ZeroGPU admits a request by the seconds that it reserves, before a worker is assigned. With too few the run is killed,
and with too many a user who has enough quota is rejected.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from h3_engine.cost.rates import get_sm_count, load_rates, parse_rates
from h3_engine.cost.work import count_work
from h3_engine.plan.workload import Workload
from h3_engine.settings import Precision, Settings
from h3_engine.weights.checkpoint import Checkpoint

MARGIN = 1.13

# Without calibration: the rates of an H100 at int8, times a safety factor for a slower GPU or another precision.
# Each is in seconds per unit of a counter in `work.STAGE_COUNTERS`, whose names are a stored format.
H100_RATES = {
    "request": 0.0461,
    "tokens": 3.49e-05,
    "vision_tokens": 7.66e-05,
    "clips": 0.0108,
    "encoded_tiles": 0.00286,
    "steps": 0.0211,
    "row_steps": 3.73e-05,
    "attended_pairs": 1.83e-09,
    "sound": 0.097,
    "frames": 0.000653,
    "video": 0.032,
    "decoded_tiles": 0.0143,
}
_SAFETY_FACTORS = {Precision.INT8: 2.2, Precision.FP32: 30.0}
_DEFAULT_SAFETY_FACTOR = 4.5

# A cold start. Each figure is somewhat worse than an H100's measurement, which docs/performance.md has.
_WORKER_START_SECONDS = 6.0  # the CUDA context, its libraries' kernels, and the compiled package
_H2D_BYTES_PER_SECOND = 10e9
_TRITON_COMPILE_SECONDS = 60.0  # and tuning, without a compiled package or the disk caches
_WEIGHT_BYTES = {Precision.BF16: 97e9, Precision.FP32: 192e9}  # of one task's components, at the released sizes
_QUANTIZED_WEIGHT_BYTES = 52e9


@dataclass(frozen=True)
class Estimate:
    seconds: float  # on a warm worker with a full GPU, MARGIN included
    cold_seconds: float  # added for a new worker
    calibrated: bool  # whether the rates were measured on this GPU architecture

    @property
    def booking(self) -> int:
        """The seconds to reserve."""
        return math.ceil(self.seconds + self.cold_seconds)


def estimate_seconds(
    workloads: Sequence[Workload],
    checkpoint: Checkpoint,
    settings: Settings,
    compiled: bool,
    package_rates: Mapping[str, Any] | None = None,
    must_compile: bool = False,
    fixed_length: int | None = None,
    read_bytes_per_second: float | None = None,
) -> Estimate:
    """Estimate `workloads` with this machine's rates, else the compiled package's, else conservative ones.

    `fixed_length` is the sequence length of a package with static shapes, to which shorter sequences are padded.
    `read_bytes_per_second` is the measured rate of the weight files, which limits a cold start if it is low.
    """
    rates = load_rates(checkpoint, settings, compiled) or parse_rates(package_rates)
    unit_seconds = H100_RATES if rates is None else rates.seconds
    if rates is not None:  # `processors` is the SM count of the GPU that they were measured on
        slowdown = rates.processors / get_sm_count(settings.device)
    elif checkpoint.kind == "miniature":
        slowdown = 1.0
    else:
        slowdown = _SAFETY_FACTORS.get(settings.quant, _DEFAULT_SAFETY_FACTOR)
    seconds = 0.0
    for workload in workloads:
        work = count_work(workload, fixed_length or 0)
        seconds += sum(count * unit_seconds[name] for name, count in work.items())

    cold_seconds = 0.0
    if settings.device == "cuda" and workloads:
        load_rate = min(_H2D_BYTES_PER_SECOND, read_bytes_per_second or math.inf)
        load_seconds = _count_weight_bytes(workloads[0], checkpoint, settings.quant) / load_rate
        cold_seconds = _WORKER_START_SECONDS + load_seconds + (_TRITON_COMPILE_SECONDS if must_compile else 0)
    return Estimate(MARGIN * slowdown * seconds, cold_seconds, calibrated=rates is not None)


def _count_weight_bytes(workload: Workload, checkpoint: Checkpoint, precision: Precision) -> float:
    """Return the bytes that a new worker copies to the GPU for `workload`."""
    model_bytes = 0 if checkpoint.kind == "miniature" else _WEIGHT_BYTES.get(precision, _QUANTIZED_WEIGHT_BYTES)
    loras = workload.sampling.loras
    return model_bytes + (loras.resident_bytes if loras else 0)
