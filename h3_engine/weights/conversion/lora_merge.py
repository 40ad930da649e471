"""`h3 convert --merge`: adds LoRAs to the released weights in float32, as each tensor is converted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from h3_engine.errors import CheckpointError, InputError
from h3_engine.lora.loader import read_matching_adapters
from h3_engine.lora.sources import resolve_lora
from h3_engine.lora.targets import get_adaln_index
from h3_engine.lora.types import ActiveLora
from h3_engine.model.adaln_table import fit_affine_map, interpolate_table
from h3_engine.schema.request import Lora
from h3_engine.schema.stream_config import serialize_stream_config
from h3_engine.schema.validators import validate_lora_scale
from h3_engine.settings import Settings
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.weights.adaln_tables import attach_adaln_table, load_table, read_adaln_inputs
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.manifest import MergedLora, read_manifest


@dataclass(frozen=True)
class LoraMerge:
    """The LoRAs to merge. The default instance merges nothing."""

    manifest_entries: tuple[MergedLora, ...] = ()
    loras: Mapping[str, tuple[ActiveLora, ...]] = field(default_factory=dict)  # by transformer that changes
    # By (transformer, `ActiveLora.adaln_table`): the affine map from the model's AdaLN input to that table's.
    adaln_maps: Mapping[tuple[str, Path], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def compute_digest(self, component: str) -> str:
        """Hash the scales as well as the files: alpha may come from a file's name or from adapter_config.json."""
        return compute_digest(
            [
                [lora.adapter.sha256, lora.strength, [(t.name, t.scale, t.gate_first) for t in lora.adapter.targets]]
                for lora in self.loras[component]
            ]
        )

    def extend_fingerprint(self, component: str, fingerprint: str) -> str:
        """Return the component's fingerprint after merging, given its `fingerprint` before."""
        return compute_digest([fingerprint, self.compute_digest(component)]) if component in self.loras else fingerprint

    def get_target_names(self, component: str) -> set[str]:
        return {target.name for lora in self.loras.get(component, ()) for target in lora.adapter.targets}

    def merge_tensor(self, component: str, name: str, tensor: Tensor) -> Tensor:
        """Add all updates of the released tensor `name`. A changed tensor is float32, so it is rounded only once."""
        merged = None
        layer, _, kind = name.rpartition(".")
        for lora in self.loras.get(component, ()):
            for target in lora.adapter.targets:
                if target.name != layer:
                    continue
                table = None if get_adaln_index(layer) is None else lora.adaln_table
                if kind == "weight" or table is not None:
                    _check_file_unchanged(lora)
                    down, up = target.get_factors(lora.adapter.map_file(), lora.strength)
                    if table is not None:
                        matrix, offset = self.adaln_maps[component, table]
                        down = down @ (matrix.T if kind == "weight" else offset[:, None])
                    merged = tensor.to(torch.float32, copy=True) if merged is None else merged
                    merged.view(len(merged), -1).addmm_(up.to(merged.device), down.to(merged.device))
                    _check_file_unchanged(lora)
        return tensor if merged is None else merged


NO_MERGE = LoraMerge()


def _check_file_unchanged(lora: ActiveLora) -> None:
    if not lora.adapter.is_file_unchanged():
        raise CheckpointError(f"{lora.name} was changed or removed while it was being merged; run again.")


def read_lora_merge(loras: Sequence[Lora], checkpoint: Checkpoint, settings: Settings) -> LoraMerge:
    """Validate `loras` before any weights are read. Each is merged into every transformer that it can apply to."""
    if loras and (manifest := read_manifest(checkpoint.directory, checkpoint.name)):
        raise InputError(
            f"{checkpoint.name} is a store, and --merge needs the original weights; set H3_MODEL_REPO to "
            f"{manifest.origin or 'the checkpoint that it was converted from'}."
        )
    entries = []
    loras_by_transformer = defaultdict[str, tuple[ActiveLora, ...]](tuple)
    for lora in loras:
        strength = validate_lora_scale(lora.scale)
        name, path = resolve_lora(lora, settings)
        if lora.audio_scale not in (None, strength):
            raise InputError(f"{name} has an audio scale, and merged weights apply to all tokens; omit it.")
        if not strength:
            raise InputError(f"{name} has a scale of 0, so it would change nothing; give another, or leave it out.")
        if not (adapters := read_matching_adapters(path, checkpoint.configs)):
            raise InputError(f"{name} is for the Ref2VA transformer, which {checkpoint.name} lacks; leave it out.")
        for transformer, adapter in adapters.items():
            active_lora = attach_adaln_table(ActiveLora(name, adapter, strength), transformer, checkpoint, settings)
            loras_by_transformer[transformer] += (active_lora,)
        first_adapter = next(iter(adapters.values()))
        header = serialize_stream_config(first_adapter.stream_config) if first_adapter.stream_config else {}
        entries.append(MergedLora(name, first_adapter.sha256, strength, tuple(adapters), bool(header), header))
    if len(names := [entry.name for entry in entries if entry.causal]) > 1:
        raise InputError(f"{' and '.join(names)} are each a causal LoRA, and a stream follows only one; keep one.")
    adaln_maps = {
        (transformer, table): _fit_adaln_map(read_adaln_inputs(transformer, checkpoint, settings), load_table(table))
        for transformer, active_loras in loras_by_transformer.items()
        for table in {lora.adaln_table for lora in active_loras}
        if table is not None
    }
    return LoraMerge(tuple(entries), dict(loras_by_transformer), adaln_maps)


def _fit_adaln_map(model_table: Tensor, lora_table: Tensor) -> tuple[Tensor, Tensor]:
    return fit_affine_map(model_table, interpolate_table(lora_table, torch.linspace(0, 1, len(model_table))))
