"""Splits a conversion into tasks. Each task reads a few shards and writes one store file."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from h3_engine.errors import CheckpointError
from h3_engine.kernels.linear_methods import Int8LinearMethod
from h3_engine.model.linear import FusedLinear
from h3_engine.model.registry import create_empty_component
from h3_engine.settings import Precision
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.conversion.lora_merge import NO_MERGE, LoraMerge
from h3_engine.weights.conversion.rules import (
    BASIS_KEY,
    TIME_EMBEDDER_LINEARS,
    ConversionRule,
    get_conversion_rules,
)
from h3_engine.weights.conversion.sources import ComponentSource, is_quantized, open_source
from h3_engine.weights.folds import FOLD_PREFIX, FoldRequest, get_adaptive_rank_rules, get_extra_fold_rules
from h3_engine.weights.single_file.quantization import StoredWeight
from h3_engine.weights.store import get_fold_directory, get_fold_fingerprint, write_store_file

_BASIS_FILE = "basis.safetensors"


@dataclass(frozen=True)
class ConversionTask:
    source: ComponentSource
    path: Path
    fingerprint: str
    file_count: int  # in the complete directory of `path`
    rules: Sequence[ConversionRule]
    expected_tensors: Mapping[str, Tensor]  # meta tensors; omits fold tensors whose rank is not known yet

    @property
    def shards(self) -> list[str]:
        return sorted({self.source.shard_map[name] for rule in self.rules for name in rule.source_names})

    @property
    def output_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.expected_tensors.values())


def plan_conversion(
    checkpoint: Checkpoint,
    component: str,
    precision: Precision,
    store: Path,
    fingerprint: str,
    folds: Sequence[FoldRequest],
    merge: LoraMerge = NO_MERGE,
) -> list[ConversionTask]:
    """Return the tasks for `component` and its extra `folds`, ordered for a single pass through the shards."""
    module = create_empty_component(component, checkpoint.configs[component], precision)
    rules, expected = get_conversion_rules(module), module.state_dict()
    if merge.get_target_names(component).intersection(TIME_EMBEDDER_LINEARS):  # the basis's rank is not known yet
        rules = get_adaptive_rank_rules(module)
        expected = {key: x for key, x in expected.items() if not key.startswith(FOLD_PREFIX) or key.endswith(".bias")}
    required_names = frozenset(name for rule in rules for name in rule.source_names)
    source = open_source(checkpoint, component, module, required_names, merge)

    tasks = _group_rules(source, store / component, fingerprint, rules, expected)
    for digest, request in {request.digest: request for request in folds}.items():
        directory = get_fold_directory(store, component, digest)
        fold_rules = get_extra_fold_rules(module, request)
        tasks += _group_rules(source, directory, get_fold_fingerprint(fingerprint, digest), fold_rules, {})
    return sorted(tasks, key=lambda task: (task.path.name != _BASIS_FILE, task.shards[::-1]))


def _group_rules(
    source: ComponentSource,
    directory: Path,
    fingerprint: str,
    rules: Sequence[ConversionRule],
    expected: Mapping[str, Tensor],
) -> list[ConversionTask]:
    """Return one task per output file: each block, the fold basis, and everything else."""
    rules_by_file = defaultdict(list)
    for rule in rules:
        if match := re.match(r"(?:blocks|fold\.projections)\.(\d+)\.", rule.output_names[0]):
            rules_by_file[f"block-{int(match[1]):02}.safetensors"].append(rule)
        else:
            rules_by_file[_BASIS_FILE if BASIS_KEY in rule.output_names else "outer.safetensors"].append(rule)
    tasks = []
    for file, file_rules in rules_by_file.items():
        tensors = {name: expected[name] for rule in file_rules for name in rule.output_names if name in expected}
        tasks.append(ConversionTask(source, directory / file, fingerprint, len(rules_by_file), file_rules, tensors))
    return tasks


def run_task(task: ConversionTask, shard_directory: Path, device: torch.device) -> None:
    """Write the task's file. Shards are mapped again for each task, so that their pages do not accumulate."""
    sources = task.source.read_weights(shard_directory, [name for rule in task.rules for name in rule.source_names])
    outputs: dict[str, Tensor] = {}
    for rule in task.rules:
        dependencies = [load_file(task.path.with_name(_BASIS_FILE))[name] for name in rule.dependencies]
        outputs |= _apply_rule(task, rule, sources, dependencies, device)
    write_store_file(task.path, outputs, task.fingerprint, task.file_count)


def _apply_rule(
    task: ConversionTask,
    rule: ConversionRule,
    sources: Mapping[str, StoredWeight],
    dependencies: list[Tensor],
    device: torch.device,
) -> dict[str, Tensor]:
    source = task.source
    description = f"{rule.source_names[0]} in {source.description}"
    if BASIS_KEY in rule.output_names:  # it is cheap, and its fit is validated on the CPU
        device = torch.device("cpu")
    try:
        if (converted := _copy_int8_codes(source, rule, sources)) is None:
            inputs = [
                source.merge.merge_tensor(source.name, name, sources[name].dequantize(device))
                for name in rule.source_names
            ]
            converted = rule.convert(*inputs, *(tensor.to(device) for tensor in dependencies))
        outputs = dict(zip(rule.output_names, converted, strict=True))
    except (RuntimeError, AssertionError) as error:  # torchao checks its size constraints with `assert`
        reason = str(error).partition("\n")[0].rstrip(".")
        raise CheckpointError(f"{description} cannot be converted: {reason}.") from error
    for name, tensor in outputs.items():
        if name in task.expected_tensors and tensor.shape != task.expected_tensors[name].shape:
            raise CheckpointError(f"{description} does not have the shape that its config.json gives.")
        if not is_quantized(tensor) and not all(bound.isfinite() for bound in tensor.aminmax()):
            raise CheckpointError(f"{description} has values that are not finite in {tensor.dtype}.")
    return {name: tensor.cpu() for name, tensor in outputs.items()}


def _copy_int8_codes(
    source: ComponentSource, rule: ConversionRule, sources: Mapping[str, StoredWeight]
) -> tuple[Tensor, ...] | None:
    """Return the packed weight of an int8 linear without rounding it again, if its sources' rotation is the same."""
    layer = source.module.get_submodule(rule.output_names[0].rpartition(".")[0])
    if not (isinstance(layer, FusedLinear) and isinstance(layer.method, Int8LinearMethod)):
        return None
    merged_layers = source.merge.get_target_names(source.name)
    parts = []
    for name in rule.source_names:
        if name.removesuffix(".weight") in merged_layers or (part := sources[name].get_exact_codes()) is None:
            return None
        parts.append(part)
    codes, scales = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
    return codes.view(layer.weight.shape), scales
