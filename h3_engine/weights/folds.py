"""Extra AdaLN folds. An adapter that changes the time embedder moves `silu(temb)` outside the stored fold's basis."""

import hashlib
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3_engine.errors import CheckpointError, InputError
from h3_engine.model.adaln_fold import FOLD_RANK, AdaLNFold, fit_basis
from h3_engine.model.linear import create_meta_parameter
from h3_engine.weights.conversion.rules import BASIS_KEY, TIME_EMBEDDER_LINEARS, ConversionRule, get_conversion_rules
from h3_engine.weights.store import assign_tensors

FOLD_PREFIX = "fold."
_CANDIDATE_RANKS = (FOLD_RANK, 24, 32, 48, 64, 96)  # at the released sizes each basis vector costs 19 MB
_CANDIDATE_STRENGTH_RANGES = ((0.0, 2.0), (1.0, 1.0))
_STRENGTH_RANGE_KEY = "strengths"  # a stored tensor's name

# By layer name: (rank, in_features) and (out_features, rank), with alpha / rank multiplied in.
Deltas = Mapping[str, tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class FoldRequest:
    """Asks for a fold of transformer `component` with `deltas` applied to one or both of TIME_EMBEDDER_LINEARS.

    `deltas` holds factors because the last bits of their product, and so its digest, differ between machines.
    """

    component: str
    deltas: Deltas

    @cached_property
    def digest(self) -> str:
        hasher = hashlib.sha256()
        for name, factors in sorted(self.deltas.items()):
            for factor in factors:
                hasher.update(f"{name}{tuple(factor.shape)}".encode() + factor.float().numpy(force=True).tobytes())
        return hasher.hexdigest()[:16]


class ExtraFold(AdaLNFold):
    strengths: tuple[float, float]  # the adapter strengths for which the basis was fitted and checked


def check_fold_request(request: FoldRequest, configs: Mapping[str, Mapping[str, Any]]) -> None:
    if "time_embed_dim" not in (config := configs.get(request.component, {})):
        raise InputError(f"The checkpoint has no transformer called {request.component} to fold for.")
    if not request.deltas or set(request.deltas) - set(TIME_EMBEDDER_LINEARS):
        layers = " and ".join(TIME_EMBEDDER_LINEARS)
        raise InputError(f"A fold is for an adapter's changes to {layers}, and to nothing else.")
    sizes = (config["freq_dim"], config["time_embed_hidden_dim"], config["time_embed_dim"])
    for name, (down, up) in request.deltas.items():
        in_features, out_features = sizes[TIME_EMBEDDER_LINEARS.index(name) :][:2]
        if down.shape[1:] != (in_features,) or up.shape != (out_features, len(down)):
            raise InputError(f"The adapter's {name} is not {out_features}x{in_features}, so it is for another model.")
        if not (down.isfinite().all() and up.isfinite().all()):
            raise InputError(f"The adapter's {name} has values that are not finite.")


def get_extra_fold_rules(transformer: nn.Module, request: FoldRequest) -> list[ConversionRule]:
    """Return the transformer's rules for `fold.*`, with the basis fitted for `request`."""
    fit = partial(_fit_adapted_basis, transformer.get_submodule("time_proj"), request.deltas)
    return [
        replace(rule, output_names=(BASIS_KEY, _STRENGTH_RANGE_KEY), convert=fit)
        if rule.output_names == (BASIS_KEY,)
        else rule
        for rule in get_conversion_rules(transformer)
        if rule.output_names[0].startswith(FOLD_PREFIX)
    ]


def get_adaptive_rank_rules(transformer: nn.Module) -> list[ConversionRule]:
    """Return all of the transformer's rules, with a basis whose rank grows to fit a merged time embedder."""

    def fit_merged_basis(*embedder_tensors: Tensor) -> tuple[Tensor]:
        return _fit_adapted_basis(transformer.get_submodule("time_proj"), {}, *embedder_tensors)[:1]

    rules = get_conversion_rules(transformer)
    return [replace(rule, convert=fit_merged_basis) if rule.output_names == (BASIS_KEY,) else rule for rule in rules]


def resize_fold(fold: AdaLNFold, rank: int) -> None:
    """Replace the fold's parameters with meta parameters for a basis of `rank` vectors."""
    fold.basis = create_meta_parameter(rank, fold.basis.shape[1], dtype=torch.float32)
    out_features = len(fold.get_parameter("projections.0.bias"))
    fold.projections = nn.ModuleList(nn.Linear(rank, out_features, device="meta") for _ in fold.projections)
    fold.requires_grad_(False)


def _fit_adapted_basis(time_proj: nn.Module, deltas: Deltas, *embedder_tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the smallest basis for the widest strength range that fits, and that range."""

    def embed_timesteps(min_strength: float, max_strength: float, timesteps: Tensor) -> Tensor:
        # A golden-ratio sequence covers the (timestep, strength) rectangle evenly, in the fitted and the checked half.
        fractions = torch.arange(len(timesteps), dtype=torch.float64) * (math.sqrt(5) - 1) / 2 % 1
        strengths = (min_strength + (max_strength - min_strength) * fractions).float()[:, None]
        hidden = time_proj(timesteps)
        weights, biases = embedder_tensors[::2], embedder_tensors[1::2]
        for name, weight, bias in zip(TIME_EMBEDDER_LINEARS, weights, biases, strict=True):
            output = F.linear(hidden, weight.float(), bias.float())
            if name in deltas:
                down, up = (factor.float().cpu() for factor in deltas[name])
                output += strengths * F.linear(F.linear(hidden, down), up)
            hidden = F.silu(output)
        return hidden

    for strength_range in _CANDIDATE_STRENGTH_RANGES:
        for rank in _CANDIDATE_RANKS:
            with suppress(CheckpointError):
                return fit_basis(partial(embed_timesteps, *strength_range), rank), torch.tensor(strength_range)
    raise InputError(
        f"The adapter's time embedding does not fit a basis of rank {_CANDIDATE_RANKS[-1]}, so it cannot be folded."
    )


def build_extra_fold(config: Mapping[str, Any], stored_tensors: Mapping[str, Tensor]) -> ExtraFold:
    fold = ExtraFold(config)
    resize_fold(fold, len(stored_tensors[BASIS_KEY]))
    tensors = {name.removeprefix(FOLD_PREFIX): tensor for name, tensor in stored_tensors.items()}
    min_strength, max_strength = tensors.pop(_STRENGTH_RANGE_KEY).tolist()
    fold.strengths = (min_strength, max_strength)
    assign_tensors(fold, tensors, "fold")
    return fold
