"""Applies a request's LoRAs to a transformer for the duration of a run. The base weights are never modified."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3_engine.errors import GenerationError
from h3_engine.lora.targets import AUDIO_LAYERS, get_adaln_index, parse_block_layer
from h3_engine.lora.types import ActiveLora, LoraSet, LoraTarget
from h3_engine.model.adaln_fold import AdaLNFold
from h3_engine.model.adaln_table import AdaLNUpdate
from h3_engine.model.transformer import LoraState, Transformer
from h3_engine.pipeline.replaced_weights import (
    pack_adaln_replacement,
    pack_replaced_parameters,
    replace_parameters,
)
from h3_engine.weights.adaln_tables import load_table
from h3_engine.weights.load import Weights
from h3_engine.weights.lora_folds import load_stored_fold

LoraFactors = tuple[Tensor, Tensor]  # (rank, in_features), (out_features, rank)


class _LoraTerm(NamedTuple):
    target: LoraTarget
    file_bytes: Tensor  # the LoRA's whole file, on the device
    strength: float  # multiplied into the up matrix
    gains: tuple[float, float] = (1.0, 1.0)  # on video and text tokens, and on audio tokens


@dataclass(frozen=True)
class _PackedLoras:
    lora_set: LoraSet
    state: LoraState
    outer_factors: dict[str, LoraFactors]  # by the name of a linear outside the blocks; applied by forward hooks


class _OpenRun(NamedTuple):
    transformer_name: str
    has_hooks: bool


class LoraManager:
    """Keeps the last request's LoRAs packed on the device."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self._weights, self._device = weights, device
        self._packed: _PackedLoras | None = None
        self._open_runs: list[_OpenRun] = []

    def get_required_bytes(self, lora_set: LoraSet | None, seq_len: int, working_bytes: int = 0) -> int:
        """Return `working_bytes` plus what a run with `lora_set` needs beyond the GPU memory allocated already."""
        if lora_set is None:
            return working_bytes
        return lora_set.get_peak_bytes(seq_len, working_bytes, self._is_packed(lora_set))

    @contextmanager
    def activate(self, transformer_name: str, lora_set: LoraSet | None) -> Iterator[LoraState]:
        """Yield the LoraState for the blocks, with hooks on the other adapted linears until the context exits."""
        transformer = self._weights.components[transformer_name]
        assert isinstance(transformer, Transformer)
        if not self._is_packed(lora_set):
            self.free_packed_loras()  # first, to free its memory
            self._packed = None if lora_set is None else self._pack_loras(transformer, lora_set)
        state, outer_factors = (self._packed.state, self._packed.outer_factors) if self._packed else (LoraState(), {})

        # A hook affects every caller of its module, so a run with hooks cannot share the transformer.
        run = _OpenRun(transformer_name, has_hooks=bool(outer_factors or state.replaced_parameters))
        others = [other for other in self._open_runs if other.transformer_name == transformer_name]
        if any(run.has_hooks or other.has_hooks for other in others):
            raise GenerationError("Another run is still open, and LoRAs cannot be shared with it; finish or close it.")
        with ExitStack() as stack:
            self._open_runs.append(run)
            stack.callback(self._open_runs.remove, run)
            for name, factors in outer_factors.items():
                linear = transformer.get_submodule(name)
                stack.enter_context(linear.register_forward_hook(partial(_add_lora_output, factors)))
            for name, parameters in state.replaced_parameters.items():
                stack.enter_context(replace_parameters(transformer.get_submodule(name), parameters))
            yield state

    def free_packed_loras(self, unless_equal_to: LoraSet | None = None) -> None:
        if not self._is_packed(unless_equal_to):
            self._packed = None

    def _is_packed(self, lora_set: LoraSet | None) -> bool:
        return self._packed is not None and self._packed.lora_set == lora_set

    def _pack_loras(self, transformer: Transformer, lora_set: LoraSet) -> _PackedLoras:
        terms_by_linear: dict[str, list[_LoraTerm]] = defaultdict(list)
        adaln_updates = []
        adaln_replacement = None
        replaced_parameters = {}
        for lora in lora_set.loras:
            if lora.is_enabled:
                file_bytes = self._load_file(lora)
                for target in lora.adapter.targets:
                    if get_adaln_index(target.name) is None:
                        terms_by_linear[target.name].append(_make_term(lora, target, file_bytes))
                if lora.adapter.adaln_width is not None:
                    adaln_updates.append(_make_adaln_update(lora, file_bytes, transformer.dtype))
                if lora.adapter.replacements:  # only the preset's LoRA has any
                    adaln_replacement = pack_adaln_replacement(transformer, lora, file_bytes)
                    replaced_parameters = pack_replaced_parameters(transformer, lora, file_bytes)

        terms_by_block: dict[int, dict[str, list[_LoraTerm]]] = defaultdict(dict)
        outer_factors = {}
        for name, terms in terms_by_linear.items():
            match parse_block_layer(name):
                case None:
                    outer_factors[name] = _concatenate_terms(terms, transformer.get_parameter(f"{name}.weight").dtype)
                case block_index, layer:
                    terms_by_block[block_index][layer] = terms
        block_weights = {}
        for block_index, terms_by_layer in terms_by_block.items():
            factors = {layer: _concatenate_terms(terms, torch.float32) for layer, terms in terms_by_layer.items()}
            gains = {layer: _concatenate_gains(terms) for layer, terms in terms_by_layer.items() if _has_gains(terms)}
            block_weights[block_index] = transformer.get_block(block_index).pack_lora(factors, self._device, gains)
        state = LoraState(
            block_weights,
            tuple(adaln_updates),
            self._load_fold(transformer, lora_set),
            adaln_replacement,
            replaced_parameters,
        )
        return _PackedLoras(lora_set, state, outer_factors)

    def _load_file(self, lora: ActiveLora) -> Tensor:
        """Copy the whole file in one transfer: hundreds of small copies from pageable memory would each block."""
        if not lora.adapter.is_file_unchanged():
            raise GenerationError(f"{lora.name} was changed or removed after it was checked; send the request again.")
        return self._weights.copy_to_device(lora.adapter.map_file())

    def _load_fold(self, transformer: Transformer, lora_set: LoraSet) -> AdaLNFold | None:
        if lora_set.fold_digest is None:
            return None
        fold = self._weights.get_extra_folds(lora_set.transformer).get(lora_set.fold_digest)
        if fold is None and self._weights.store:  # it may have been converted after the weights were loaded
            fold = load_stored_fold(self._weights.store, lora_set.transformer, lora_set.fold_digest, transformer.config)
        if fold is None:
            raise GenerationError("The LoRA's fold is missing; make it again with h3 convert --fold-for.")
        # Return a copy with its parameters on the device. The original's stay memory-mapped.
        memo = {id(weight): nn.Parameter(weight.to(self._device), requires_grad=False) for weight in fold.parameters()}
        return copy.deepcopy(fold, memo)


def _make_term(lora: ActiveLora, target: LoraTarget, file_bytes: Tensor) -> _LoraTerm:
    """Only the blocks' linears see tokens of several modalities, so only they have gains."""
    video_strength, audio_strength = lora.strengths
    if parse_block_layer(target.name) is None:
        return _LoraTerm(target, file_bytes, audio_strength if target.name in AUDIO_LAYERS else video_strength)
    strength = max(lora.strengths, key=abs)
    return _LoraTerm(target, file_bytes, strength, (video_strength / strength, audio_strength / strength))


def _has_gains(terms: Sequence[_LoraTerm]) -> bool:
    return any(term.gains != (1.0, 1.0) for term in terms)


def _concatenate_gains(terms: Sequence[_LoraTerm]) -> Tensor:
    return torch.cat([torch.tensor(term.gains).expand(len(term.target.rank_range), 2) for term in terms])


def _make_adaln_update(lora: ActiveLora, file_bytes: Tensor, dtype: torch.dtype) -> AdaLNUpdate:
    factors = {
        layer_index: _concatenate_terms([_LoraTerm(target, file_bytes, 1.0)], dtype)
        for target in lora.adapter.targets
        if (layer_index := get_adaln_index(target.name)) is not None
    }
    table = None if lora.adaln_table is None else load_table(lora.adaln_table).to(file_bytes.device)
    return AdaLNUpdate(
        factors, torch.tensor(lora.strengths, dtype=torch.float32, device=file_bytes.device)[:, None], table
    )


def _add_lora_output(factors: LoraFactors, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + F.linear(F.linear(inputs[0], factors[0]), factors[1])


def _concatenate_terms(terms: Sequence[_LoraTerm], dtype: torch.dtype) -> LoraFactors:
    """Concatenate along the rank, which sums the terms. This always copies, so no view keeps a file in memory."""
    downs, ups = zip(*(term.target.get_factors(term.file_bytes, term.strength) for term in terms), strict=True)
    return torch.cat(downs).to(dtype), torch.cat(ups, dim=1).to(dtype)
