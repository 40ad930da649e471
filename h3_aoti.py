"""Blocks compiled ahead of time (AOTInductor): build, verify, upload, download and patch.

One block is exported with a dynamic sequence length and no weights, so its package serves every block of a stack at any
size. A stack is a stock diffusers transformer's `transformer_blocks`, or a `Stack`. A repo, on the Hub or in a
directory, holds:

    <precision>/torch<X.Y>/sm<cc>/<shape>/package/manifest.json
    <precision>/torch<X.Y>/sm<cc>/<shape>/package/submodules/<stack>/package.pt2

Other H3 Spaces copy this file and `spaces_constant_binding_patch.py`, so it stays one module and imports nothing else
of the project. In the interface that they share, `width` is the numeric precision and `rows` the sequence length.
"""

import copy
import hashlib
import inspect
import json
import multiprocessing
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import huggingface_hub
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from spaces_constant_binding_patch import (
    InputSpec,
    OutOfRangeError,
    Package,
    PackageError,
    compile_archive,
    get_block_tensors,
    get_dtype_name,
    unwrap_tensor_subclasses,
)

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = 1
GPU_LOCK_FILE = "gpu.lock"
STOCK_STACK = "transformer_blocks"
MAX_SEQ_LEN = 262_144
NUM_VARIANTS = 4
# Garbage collection would spend seconds on the libraries' objects, during their import and at exit.
_SUBPROCESS_SCRIPT = """
import gc, sys
gc.set_threshold(100_000)
import torch
torch.save(torch.load(sys.argv[1], weights_only=False)(), sys.argv[2])
gc.freeze()
"""
BUILD_HINT = "Build it on this hardware with `h3 compile --upload` or the Compile tab (H3_DEBUG=1), or set H3_AOTI=0."


@dataclass(frozen=True)
class Stack:
    """Blocks of one class and size: one submodule of a package. A block takes tensors and returns one tensor.

    It may mutate any input but the first. Blocks may be in several stacks that take different numbers of tensors.
    """

    name: str  # its directory under package/submodules
    blocks: Sequence[nn.Module]
    signature: str  # a digest of the block's code and sizes
    inputs: Callable[[int, int, torch.device], tuple[Any, ...]]  # (length, variant, device) -> arguments; picklable
    dims: tuple[dict[int, str], ...]  # for each tensor argument: axis -> name of a dimension; "rows" is the length
    ranges: dict[str, tuple[int, int]]  # inclusive; equal bounds mean static
    export_length: int
    check_lengths: tuple[int, ...]
    tolerance: float  # relative L2 between compiled and uncompiled, on the output minus the first argument
    strict: bool = True  # `torch.export`'s mode; only the strict one traces raw Triton launches


Target = nn.Module | Sequence[Stack]
Entry = dict[str, Any]  # one stack's record in the manifest
_OpenStack = tuple[str, Sequence[nn.Module], Package]  # name, blocks, archive


# Settings and keys


def width() -> str:
    """Return the precision in a stock transformer's key."""
    return (_get_env("H3_WIDTH") or _get_env("H3_QUANT", "bf16")).lower()


_get_default_precision = width  # for the functions whose `width` parameter shadows it


def get_shape() -> str:
    """Return `dynamic`, or the `HxWxF` of a package with a static sequence length."""
    pattern = r"dynamic|([1-9]\d{1,3}x){2}[1-9]\d{0,2}"
    return _get_env("H3_AOTI_SHAPE", "dynamic", pattern, "dynamic or HxWxF, such as 768x1344x124")


def duration() -> int:
    """Return the GPU seconds to reserve for a build."""
    return _get_env_int("H3_AOTI_DURATION", 900)


def check_settings() -> None:
    """Raise for an invalid H3_AOTI_* variable, so that it is not mistaken for a missing package."""
    _get_mode(), _get_repo_type(), get_shape(), duration()


def artifact_key(width: str | None = None) -> str:
    return _validate_key(f"{width or _get_default_precision()}/{_get_runtime(torch.cuda.is_available())}/{get_shape()}")


def _validate_key(key: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*){3}", key):
        raise PackageError(f"{key!r} is not a package key such as bf16/torch2.11/sm120/dynamic.")
    return key


def _get_runtime(on_gpu: bool) -> str:
    version = ".".join(torch.__version__.split(".")[:2])
    return f"torch{version}/" + ("sm{}{}".format(*torch.cuda.get_device_capability()) if on_gpu else "cpu")


def _get_mode() -> str:
    return _get_env("H3_AOTI", "", "[01]", "0 (off) or 1 (required), or leave it unset")


def _get_repo_type() -> str:
    return _get_env("H3_AOTI_REPO_TYPE", "dataset", "dataset|model", "dataset or model")


def _get_env(name: str, default: str = "", pattern: str = ".*", expected: str = "") -> str:
    value = os.environ.get(name, "").strip()
    if value and not re.fullmatch(pattern, value):
        raise PackageError(f"{name} is {value!r}; set it to {expected}.")
    return value or default


def _get_env_int(name: str, default: int) -> int:
    return int(_get_env(name, str(default), r"[1-9]\d*", "a positive integer"))


# Loading: patch a package into a model at startup


def maybe_load(target: Target, width: str | None = None, fallback: Path | None = None) -> bool:
    """Patch in this machine's package from H3_AOTI_REPO, or if that is unset from the directory `fallback`.

    Does not use the GPU. Call it once the weights have their final dtypes and, on ZeroGPU, before the app is launched.
    """
    if state(target).patched:
        return True
    check_settings()
    if _get_mode() == "0":
        _set_state(target, State("H3_AOTI is 0"))
        return False
    key = artifact_key(width)
    try:
        _patch_target(target, _download_package(key, fallback), key, check_weights=True)
    except PackageError as error:
        _set_state(target, State(f"no usable package {key}: {error}", key))
        if _get_mode() == "1":
            raise PackageError(f"H3_AOTI=1, but there is no usable package {key}: {error}. {BUILD_HINT}") from error
    return state(target).patched


def patch_blocks(target: Target, package_dir: str | Path, key: str | None = None) -> None:
    """Raise if the package is corrupt or stale. Its library is loaded, and weights are bound, at a block's call."""
    try:
        _patch_target(target, Path(package_dir), key or str(package_dir), check_weights=False)
    except PackageError as error:
        raise PackageError(f"The package at {package_dir} cannot be used: {error}.") from error


def _patch_target(target: Target, package_dir: Path, key: str, check_weights: bool) -> None:
    """Patch every stack or none."""
    manifest = read_manifest(package_dir)
    stacks = _open_stacks(target, package_dir, manifest)
    if check_weights:
        for _, blocks, package in stacks:
            for block in blocks:
                package.match_constants(get_block_tensors(block))
    new_state = State(key=key, manifest=manifest)
    forwards = dict[nn.Module, _CompiledForward]()
    is_stock = isinstance(target, nn.Module)
    is_required = _get_mode() == "1"
    for name, blocks, package in reversed(stacks):  # a block's first stack becomes its default
        for block in dict.fromkeys(blocks):
            uncompiled, alternate = _get_uncompiled_forward(block), forwards.get(block)
            forward = _CompiledForward(block, uncompiled, package, name, is_stock, is_required, new_state, alternate)
            block.forward = forwards[block] = forward
    _set_state(target, new_state)


def _open_stacks(target: Target, package_dir: Path, manifest: dict[str, Any] | None) -> list[_OpenStack]:
    if not isinstance(target, nn.Module):
        if not manifest:
            raise PackageError("it has no manifest, and such a package is only tried on the stock diffusers block")
        open_package = partial(_open_current_package, package_dir, manifest)
        return [(stack.name, stack.blocks, open_package(stack.name, stack.signature)) for stack in target]
    blocks = list(target.get_submodule(STOCK_STACK).children())
    if manifest:
        package = _open_current_package(package_dir, manifest, STOCK_STACK, _hash_stock_block(blocks[0]))
    else:
        package = Package(_get_archive_path(package_dir, STOCK_STACK))
    if len(package.inputs) != 5:
        raise PackageError(f"it takes {len(package.inputs)} tensors and the stock block takes 5")
    return [(STOCK_STACK, blocks, package)]


@dataclass(eq=False, repr=False)
class _CompiledForward:
    """Replaces a block's `forward` attribute, so that the block's hooks still run."""

    block: nn.Module
    uncompiled: Callable[..., Tensor]
    package: Package
    stack_name: str
    is_stock: bool
    is_required: bool
    state: "State"
    alternate: "_CompiledForward | None" = None  # for another stack that contains the block

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.alternate and len(_flatten_tensors((args, kwargs))) == len(self.alternate.package.inputs):
            return self.alternate(*args, **kwargs)
        try:
            output = self.package(get_block_tensors(self.block), self._bind_inputs(args, kwargs))
        except PackageError as error:
            self.state.calls.uncompiled[Fallback(self.stack_name, str(error))] += 1
            if self.is_required and not isinstance(error, OutOfRangeError):
                raise PackageError(f"H3_AOTI=1, but {self.state.key} cannot run {self.stack_name}: {error}.") from error
        else:
            self.state.calls.compiled[self.stack_name] += 1
            return output
        return self.uncompiled(*args, **kwargs)

    def _bind_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        if kwargs:
            bound = inspect.signature(type(self.block).forward).bind(self.block, *args, **kwargs)
            args = tuple(bound.arguments.values())[1:]
        inputs = _flatten_tensors(args)
        if not all(isinstance(tensor, Tensor) for tensor in inputs):
            raise OutOfRangeError("the call has an argument that is not a tensor")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            raise OutOfRangeError("the call needs gradients; use torch.no_grad()")
        if self.is_stock:
            size = self.package.inputs[1].shape[0]
            min_rows, max_rows = self.package.ranges[size] if isinstance(size, str) else (size, size)
            inputs[1] = pad_temb(inputs[1], min(max_rows, max(min_rows, len(inputs[1]))))
        return inputs


def pad_temb(temb: Tensor, rows: int | None = None) -> Tensor:
    """Repeat the last timestep up to `rows`. The count changes during a run, and export would specialize a 1."""
    rows = rows or _get_env_int("H3_AOTI_TEMB_ROWS", 4)
    if len(temb) > rows:
        raise OutOfRangeError(f"the call has {len(temb)} timesteps and the package takes {rows} (H3_AOTI_TEMB_ROWS)")
    return temb if len(temb) == rows else torch.cat([temb, temb[-1:].expand(rows - len(temb), -1)])


def _get_uncompiled_forward(module: nn.Module) -> Callable[..., Tensor]:
    return module.forward.uncompiled if isinstance(module.forward, _CompiledForward) else module.forward


def _flatten_tensors(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(arguments) if leaf is not None]


# Status: whether calls ran compiled


class Fallback(NamedTuple):
    """Why a patched block ran uncompiled."""

    stack_name: str
    reason: str


@dataclass(frozen=True)
class CallCounts:
    """The calls of patched blocks. Subtracting an earlier copy gives the calls since then."""

    compiled: Counter[str] = field(default_factory=Counter)  # by stack name
    uncompiled: Counter[Fallback] = field(default_factory=Counter)

    def __sub__(self, earlier: "CallCounts") -> "CallCounts":
        return CallCounts(self.compiled - earlier.compiled, self.uncompiled - earlier.uncompiled)


@dataclass(frozen=True)
class Usage:
    compiled_calls: int
    reasons: tuple[str, ...]  # why some or all calls ran uncompiled

    @property
    def compiled(self) -> bool:
        return self.compiled_calls > 0 and not self.reasons


@dataclass
class State:
    """The result of loading a package for one model, and its blocks' call counts since then, in this process."""

    reason: str | None = None  # why the blocks are not patched
    key: str | None = None
    manifest: dict[str, Any] | None = None
    calls: CallCounts = field(default_factory=CallCounts)

    @property
    def patched(self) -> bool:
        return self.reason is None

    def fixed_length(self, stack: str = STOCK_STACK) -> int | None:
        """Return the sequence length of a static package, or None."""
        entry = self.manifest["stacks"].get(stack) if self.manifest else None
        min_length, max_length = entry["ranges"]["rows"] if entry else (0, MAX_SEQ_LEN)
        return min_length if min_length == max_length else None

    def mark(self) -> CallCounts:
        """Snapshot the call counts before a run, to pass to `usage` after it."""
        return CallCounts(self.calls.compiled.copy(), self.calls.uncompiled.copy())

    def usage(self, since: CallCounts | None = None) -> Usage:
        calls = self.calls - (since or CallCounts())
        reasons = [self.reason] if self.reason else [f"{name}: {reason}" for name, reason in calls.uncompiled]
        return Usage(calls.compiled.total(), tuple(reasons))

    def status(self) -> str:
        if self.reason:
            return f"Uncompiled: {self.reason}."
        line = f"Compiled blocks: {self.key}" + ("" if self.manifest else " (no manifest)")
        return line + "".join(f"; some calls ran uncompiled ({reason})" for reason in self.usage().reasons[-1:]) + "."


_states: WeakKeyDictionary[nn.Module, State] = WeakKeyDictionary()  # keyed by a model's first block
_latest_state = State("no package has been loaded")


def state(target: Target) -> State:
    return _states.get(_get_first_block(target)) or State("no package has been loaded")


def status() -> str:
    """Return a one-line status of the model that was loaded last."""
    return _latest_state.status()


def _get_first_block(target: Target) -> nn.Module:
    return next(target.get_submodule(STOCK_STACK).children()) if isinstance(target, nn.Module) else target[0].blocks[0]


def _set_state(target: Target, new_state: State) -> None:
    global _latest_state
    _states[_get_first_block(target)] = _latest_state = new_state


# Package directories: manifests and archives


def read_manifest(package_dir: str | Path) -> dict[str, Any] | None:
    """Return the manifest, or None if the package has none."""
    path = Path(package_dir) / MANIFEST_FILE
    return _parse_manifest(path) if path.exists() else None


def add_notes(package_dir: str | Path, notes: dict[str, Any]) -> None:
    """Merge `notes` into a finished package's manifest, so that measurements are distributed with the package."""
    path = Path(package_dir) / MANIFEST_FILE
    manifest, temp_path = _parse_manifest(path), path.with_name(f".{MANIFEST_FILE}")
    temp_path.write_text(json.dumps(manifest | {"notes": manifest["notes"] | notes}, indent=1))
    temp_path.replace(path)


def _parse_manifest(path: Path) -> dict[str, Any]:
    with _translate_manifest_errors(path):
        manifest = json.loads(path.read_text())
        if manifest["version"] != MANIFEST_VERSION:
            raise PackageError(f"{path} has version {manifest['version']} and this code reads {MANIFEST_VERSION}")
        notes = manifest.get("notes")
        return manifest | {"notes": notes if isinstance(notes, dict) else {}}  # a package runs without notes


@contextmanager
def _translate_manifest_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise PackageError(f"{path} is corrupt ({error!r})") from error


def _open_current_package(
    package_dir: Path, manifest: dict[str, Any], name: str, signature: str, on_gpu: bool | None = None
) -> Package:
    """Raise unless the stack was built from `signature` for this runtime. By default a CPU package is accepted too."""
    with _translate_manifest_errors(package_dir / MANIFEST_FILE):
        if on_gpu is None:
            on_gpu = torch.cuda.is_available() and not manifest["runtime"].endswith("/cpu")
        if manifest["runtime"] != _get_runtime(on_gpu):
            raise PackageError(f"it was built for {manifest['runtime']} and this is {_get_runtime(on_gpu)}")
        if name not in manifest["stacks"]:
            raise PackageError(f"it has no {name}")
        if manifest["stacks"][name]["fingerprint"] != _hash_json(name, signature):
            raise PackageError(f"it is stale: its {name} were built from other code or sizes")
        if manifest["fingerprint"] != _hash_entries(manifest["stacks"]):
            raise PackageError("its manifest was changed after the build")
        return _open_package(package_dir, name, manifest["stacks"])


def _open_package(package_dir: Path, name: str, entries: dict[str, Entry]) -> Package:
    """Read a stack's archive, check its hash, and take its input specs from the manifest."""
    package = Package(_get_archive_path(package_dir, name))
    entry = entries[name]
    if hashlib.sha256(package.archive).hexdigest() != entry["sha256"]:
        raise PackageError(f"the archive of {name} does not match the SHA-256 in its manifest")
    package.inputs = [InputSpec(**spec) for spec in entry["inputs"]]
    package.ranges = {dim: (low, high) for dim, (low, high) in entry["ranges"].items()}
    package.unused_weights = frozenset(entry["unused"])
    return package


@contextmanager
def _stage_package(destination: Path) -> Iterator[Path]:
    """Yield a path that becomes `<destination>/package` on success, so that no unverified package is ever there."""
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination, prefix=".building-") as temp_dir:
        yield Path(temp_dir) / "new"
        if (destination / "package").exists():
            (destination / "package").rename(Path(temp_dir) / "old")
        (Path(temp_dir) / "new").rename(destination / "package")


def _get_archive_path(package_dir: Path, stack_name: str) -> Path:
    return package_dir / "submodules" / stack_name / "package.pt2"


def _hash_entries(entries: dict[str, Entry]) -> str:
    """Hash every field that calls are validated against, and none that differs between builds of the same blocks."""
    keys = ("fingerprint", "constants", "unused", "inputs", "ranges")
    return _hash_json({name: [entry[key] for key in keys] for name, entry in entries.items()})


def _hash_json(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


# Building the stock diffusers block


_export_origins: WeakKeyDictionary[ExportedProgram, tuple[Stack, torch.device]] = WeakKeyDictionary()


def export_block(pipe: Any, height: int, width: int, num_frames: int, prompt: str) -> ExportedProgram:
    """Sample a few steps with a stock pipeline to record its blocks' input shapes, and export the first block."""
    if get_shape() not in ("dynamic", f"{height}x{width}x{num_frames}"):
        raise PackageError(f"H3_AOTI_SHAPE is {get_shape()} and the export is for {height}x{width}x{num_frames}.")
    block, calls = pipe.transformer.transformer_blocks[0], []

    def record_call(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        hidden, temb, *others = _flatten_tensors(arguments)
        calls.append((hidden.device, [tensor.to("meta") for tensor in (hidden, pad_temb(temb), *others)]))

    with block.register_forward_pre_hook(record_call):
        num_steps = _get_env_int("H3_AOTI_CAPTURE_STEPS", 4)
        pipe(prompt=prompt, height=height, width=width, num_frames=num_frames, num_inference_steps=num_steps)
    device, examples = calls[-1]
    length = examples[0].shape[1]
    is_dynamic = get_shape() == "dynamic"
    is_quantized = any("parametrizations." in name for name in get_block_tensors(block))
    stack = Stack(
        name=STOCK_STACK,
        blocks=[block],
        signature=_hash_stock_block(block),
        inputs=partial(_make_stock_inputs, examples),
        dims=({1: "rows"}, {}, {0: "rows"}, {0: "rows"}, {0: "rows"}),
        ranges={"rows": (2, MAX_SEQ_LEN) if is_dynamic else (length, length)},
        export_length=length,
        check_lengths=(length, 333, 1024, 104_000 if device.type == "cuda" else 2) if is_dynamic else (length,),
        tolerance=1e-3 if examples[0].dtype == torch.float32 and not is_quantized else 5e-2,
        strict=False,
    )
    exported = _export_stack(stack, device)
    _export_origins[exported] = stack, device
    return exported


def compile_and_save(exported: ExportedProgram, destination: str | Path) -> Path:
    """Write and return `<destination>/package`. Only a result of `export_block` can be verified and gets a manifest."""
    with _stage_package(Path(destination)) as package_dir:
        if exported in _export_origins:
            stack, device = _export_origins[exported]
            entries = {stack.name: _compile_stack(stack, package_dir, device, exported)}
            list(_verify_and_write_manifest([stack], entries, package_dir, device, {}))
        else:
            archive_path = _get_archive_path(package_dir, STOCK_STACK)
            compile_archive(exported, archive_path, package_dir.with_name(GPU_LOCK_FILE), has_manifest=False)
    return Path(destination) / "package"


def _hash_stock_block(block: nn.Module) -> str:
    sizes = {name: list(weight.shape) for name, weight in block.named_parameters()}
    epsilons = [module.eps for module in block.modules() if isinstance(module, nn.RMSNorm)]
    return _hash_json(inspect.getsource(sys.modules[type(block).__module__]), sizes, epsilons)


def _make_stock_inputs(examples: Sequence[Tensor], length: int, variant: int, device: torch.device) -> tuple[Any, ...]:
    """Return random arguments at `variant + 1` timesteps, with the dtypes and feature sizes of `examples`."""
    hidden, temb, indices, cos, _ = examples
    generator = torch.Generator(device).manual_seed(length + variant)
    randn = partial(torch.randn, generator=generator, device=device)
    num_timesteps = min(variant + 1, len(temb))
    num_modalities = 3
    angles = randn(length, cos.shape[1])
    return (
        randn(len(hidden), length, hidden.shape[2], dtype=hidden.dtype),
        pad_temb(randn(num_timesteps, temb.shape[1], dtype=temb.dtype), len(temb)),
        torch.randint(num_modalities * num_timesteps, (length,), generator=generator, device=device).to(indices.dtype),
        (angles.cos().to(cos.dtype), angles.sin().to(cos.dtype)),
    )


# Building any stack


def build(
    stacks: Sequence[Stack],
    destination: str | Path,
    device: str | torch.device,
    notes: dict | None = None,
    *,
    reuse: bool = False,
    prepare: Callable[[Any, torch.device], tuple[nn.Module, dict]] = lambda stack, _: (stack.blocks[0], {}),
    max_workers: int = 1,
) -> Iterator[str]:
    """Export, compile and verify `<destination>/package`, yielding log lines. A failure changes nothing.

    `reuse` keeps the up-to-date stacks of the package that is there. For each other stack, `prepare` returns the block
    to export and its notes. It runs before any compilation, so it may time kernels. Up to `max_workers` stacks then
    compile at once, in subprocesses.
    """
    device = torch.device(device)
    final_dir = Path(destination) / "package"
    entries: dict[str, Entry] = {}
    stale_stacks: list[Stack] = []
    with _stage_package(Path(destination)) as package_dir:
        for stack in stacks:
            if reuse and (entry := (yield from _reuse_stack(stack, final_dir, package_dir, device))):
                entries[stack.name] = entry
                continue
            block, stack_notes = prepare(stack, device)
            entries[stack.name] = {"notes": stack_notes}
            stale_stacks.append(_copy_stack_to_cpu(stack, block))
            yield f"{stack.name}: prepared, with notes {stack_notes}"
        for batch in batched(stale_stacks, max_workers):
            yield from _compile_batch(batch, entries, package_dir, device)
        yield from _verify_and_write_manifest(stale_stacks, entries, package_dir, device, notes or {})
    yield f"Wrote {final_dir}"


def _reuse_stack(stack: Stack, source: Path, target: Path, device: torch.device) -> Generator[str, None, Entry | None]:
    """If the package directory `source` has the stack up to date, copy its archive to `target` and return its entry."""
    try:
        if not (manifest := read_manifest(source)):
            return None
        _open_current_package(source, manifest, stack.name, stack.signature, on_gpu=device.type == "cuda")
    except PackageError as error:
        yield f"{stack.name}: cannot reuse the existing package: {error}"
        return None
    shutil.copytree(_get_archive_path(source, stack.name).parent, _get_archive_path(target, stack.name).parent)
    yield f"{stack.name}: up to date"
    return manifest["stacks"][stack.name]


def _copy_stack_to_cpu(stack: Stack, block: nn.Module) -> Stack:
    """Return `stack` with a copy of `block` as its only block, which can be sent to a subprocess."""
    return replace(stack, blocks=[_copy_module(block, torch.device("cpu"))])


def _compile_batch(
    stacks: Sequence[Stack], entries: dict[str, Entry], package_dir: Path, device: torch.device
) -> Iterator[str]:
    """Compile `stacks` at once and complete their `entries`. Several get a subprocess each; a single one runs here."""
    yield f"Exporting and compiling {', '.join(stack.name for stack in stacks)}"
    with ExitStack() as subprocesses:
        entry_getters: list[Any] = [partial(_compile_stack, stack, package_dir, device) for stack in stacks]
        if len(stacks) > 1:
            entry_getters = [
                subprocesses.enter_context(_start_subprocess(call, package_dir.parent)) for call in entry_getters
            ]
        for stack, get_entry in zip(stacks, entry_getters, strict=True):
            entries[stack.name] |= get_entry()
            yield f"{stack.name}: built; seconds: {entries[stack.name]['seconds']}"


@torch.no_grad()
def _export_stack(stack: Stack, device: torch.device) -> ExportedProgram:
    block = unwrap_tensor_subclasses(_copy_module(stack.blocks[0], device))
    arguments = _make_arguments(stack, stack.export_length, NUM_VARIANTS - 1, device)
    dynamic = {name: torch.export.Dim(name, min=lo, max=hi) for name, (lo, hi) in stack.ranges.items() if lo < hi}
    axes = [{axis: dynamic[name] for axis, name in dims.items() if name in dynamic} for dims in stack.dims]
    shapes = pytree.tree_unflatten(axes, pytree.tree_structure(arguments))
    try:
        block(*arguments)  # lazy imports and initialization must happen outside the trace
        return torch.export.export(block, arguments, dynamic_shapes=shapes, strict=stack.strict)
    except Exception as error:
        raise PackageError(f"{stack.name} could not be exported: {error}") from error


def _compile_stack(stack: Stack, package_dir: Path, device: torch.device, exported: Any = None) -> Entry:
    """Write the stack's archive, exporting first unless `exported` is given. Return its entry, without checks."""
    started = time.perf_counter()
    exported = exported or _export_stack(stack, device)
    exported_at = time.perf_counter()
    archive_path = _get_archive_path(package_dir, stack.name)
    package = compile_archive(exported, archive_path, package_dir.with_name(GPU_LOCK_FILE), has_manifest=True)
    inputs = [
        InputSpec(get_dtype_name(tensor), [dims.get(axis, size) for axis, size in enumerate(tensor.shape)])
        for tensor, dims in zip(_flatten_tensors(exported.example_inputs), stack.dims, strict=True)
    ]
    return {
        "fingerprint": _hash_json(stack.name, stack.signature),
        "sha256": hashlib.sha256(package.archive).hexdigest(),
        "constants": {fqn: asdict(constant) for fqn, constant in package.constants.items()},
        "unused": sorted(get_block_tensors(stack.blocks[0]).keys() - {c.weight for c in package.constants.values()}),
        "inputs": [asdict(spec) for spec in inputs],
        "ranges": stack.ranges,
        "tolerance": stack.tolerance,
        "checks": [],
        "seconds": {"export": round(exported_at - started, 2), "compile": round(time.perf_counter() - exported_at, 2)},
    }


def _make_arguments(stack: Stack, length: int, variant: int, device: torch.device) -> tuple[Any, ...]:
    return pytree.tree_map(Tensor.contiguous, tuple(stack.inputs(length, variant, device)))


def _copy_module(module: nn.Module, device: torch.device) -> nn.Module:
    """Deep-copy to `device`, with tensor attributes as buffers, and no hooks or `forward` bound to the original."""
    if getattr(_get_uncompiled_forward(module), "__func__", None) is not type(module).forward:
        raise PackageError(f"A {type(module).__name__} has another `forward` than its class; a package would lack it.")
    clone = copy.copy(module)
    attributes = vars(clone)
    attributes.pop("forward", None)
    attributes.pop("extra_repr", None)  # torchao binds one that cannot be pickled
    attributes |= {name: OrderedDict() for name in vars(nn.Module()) if "hooks" in name}
    unregistered = {name: attributes.pop(name) for name, value in vars(module).items() if isinstance(value, Tensor)}

    def copy_tensors(tensors: dict[str, Any], wrap: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        return {name: None if t is None else wrap(t.detach().clone().to(device)) for name, t in tensors.items()}

    clone._parameters = copy_tensors(module._parameters, partial(nn.Parameter, requires_grad=False))
    clone._buffers = copy_tensors(module._buffers | unregistered, lambda tensor: tensor)
    clone._modules = {name: None if m is None else _copy_module(m, device) for name, m in module._modules.items()}
    clone._non_persistent_buffers_set = set()
    clone.training = False
    return clone


@contextmanager
def _start_subprocess(call: Callable[[], Any], temp_dir: Path) -> Iterator[Any]:
    """Start the picklable `call` in a fresh process. Yield a function that waits for its result; kill it on exit."""
    job_dir = Path(tempfile.mkdtemp(dir=temp_dir))
    torch.save(call, job_dir / "call")
    # Not `multiprocessing`: a ZeroGPU worker is a daemon, which it allows no children.
    command = [sys.executable, "-c", _SUBPROCESS_SCRIPT, str(job_dir / "call"), str(job_dir / "result")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}

    def wait_for_result() -> Any:
        if process.wait():  # a package prints its own error ahead of the traceback
            output = "\n".join((job_dir / "log").read_text(errors="replace").splitlines()[-40:])
            raise PackageError(f"A build subprocess exited with code {process.returncode}:\n{output}")
        return torch.load(job_dir / "result")

    with (job_dir / "log").open("w") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as process:
        try:
            yield wait_for_result
        finally:
            process.kill()


# Verifying a build


def _verify_and_write_manifest(
    stacks: Sequence[Stack], entries: dict[str, Entry], package_dir: Path, device: torch.device, notes: dict
) -> Iterator[str]:
    """Verify `stacks` in one subprocess, so that their timings do not overlap. `entries` may include reused stacks."""
    started = time.perf_counter()
    checks = []
    if stacks:
        yield "Verifying in a fresh process, with other weights and lengths"
        torch.cuda.empty_cache()
        copies = [_copy_stack_to_cpu(stack, stack.blocks[0]) for stack in stacks]
        with _start_subprocess(partial(_run_checks, copies, entries, package_dir, device), package_dir.parent) as wait:
            checks = wait()
    for name, check in checks:
        entries[name]["checks"].append(check)
        line = f"{name}: length {check['rows']:,}, variant {check['variant']}: error {check['error']:.1e}"
        if not check["error"] <= entries[name]["tolerance"]:  # NaN fails too
            raise PackageError(f"{line} against the uncompiled block; the limit is {entries[name]['tolerance']:.1e}.")
        yield f"{line}, {check['compiled_ms']:.2f} ms compiled, {check['uncompiled_ms']:.2f} ms uncompiled"
    manifest = {
        "version": MANIFEST_VERSION,
        "runtime": _get_runtime(device.type == "cuda"),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "fingerprint": _hash_entries(entries),
        "stacks": entries,
        "seconds": {"verify": round(time.perf_counter() - started, 2)},
        "notes": notes,
    }
    (package_dir / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1))


@torch.no_grad()
def _run_checks(stacks: list[Stack], entries: dict[str, Entry], package_dir: Path, device: torch.device) -> list[Any]:
    """Compare each archive with its uncompiled block, on weights that the compiler never saw."""
    torch.manual_seed(0)
    checks = []
    for stack in stacks:
        block = _copy_module(stack.blocks[0], device)
        package = _open_package(package_dir, stack.name, entries)
        for tensor in get_block_tensors(block).values():
            # A shuffle keeps any dtype's values valid, and integers of the same size can be indexed on every device.
            bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
            bits.copy_(bits.flatten()[torch.randperm(bits.numel(), device=device)].view(bits.shape))
        for index in range(max(NUM_VARIANTS, len(stack.check_lengths))):
            length = stack.check_lengths[index % len(stack.check_lengths)]
            variant = index % NUM_VARIANTS
            result = _compare_outputs(stack.name, block, package, _make_arguments(stack, length, variant, device))
            checks.append((stack.name, {"rows": length, "variant": variant} | result))
    return checks


def _compare_outputs(name: str, block: nn.Module, package: Package, arguments: tuple[Any, ...]) -> dict[str, float]:
    """Return both timings, and the largest relative error among the output and the arguments that the block mutates."""
    eager = _flatten_tensors(arguments)
    initial, compiled = ([tensor.clone() for tensor in eager] for _ in range(2))
    expected, uncompiled_ms = _time_second_call(partial(block, *arguments), eager[0].device)
    actual, compiled_ms = _time_second_call(partial(package, get_block_tensors(block), compiled), eager[0].device)
    if not (torch.equal(initial[0], eager[0]) and torch.equal(initial[0], compiled[0])):
        raise PackageError(f"{name} mutates its first argument, which a compiled block must not do")
    mutated = [triple for triple in zip(compiled, eager, initial, strict=True) if not torch.equal(*triple[1:])]
    errors = [
        (result.float() - reference).norm() / (reference.float() - start).norm()
        for result, reference, start in ((actual, expected, initial[0]), *mutated)
    ]
    return {"error": float(torch.stack(errors).max()), "compiled_ms": compiled_ms, "uncompiled_ms": uncompiled_ms}


def _time_second_call(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    """Return the result and milliseconds of a second call; the first one loads kernels."""
    for _ in range(2):
        started, result = time.perf_counter(), call()
        torch.get_device_module(device).synchronize(device)
    return result, round(1000 * (time.perf_counter() - started), 3)


# Repos: list, upload and download


def list_keys(fallback: Path | None = None) -> list[str]:
    """List the keys in H3_AOTI_REPO, or if that is unset in the directory `fallback`."""
    with _translate_repo_errors(repo := _get_repo(fallback)):
        files = _list_files(repo, _get_env("H3_AOTI_REVISION") or None)
    matches = (re.match(r"((?:[^/]+/){3}[^/]+)/package/submodules/", file) for file in files)
    return sorted({match[1] for match in matches if match})


def upload(package_dir: str | Path, key: str, replace: bool = False) -> str:
    """Upload a verified package to `<key>/package` in H3_AOTI_REPO, in one commit. Return its URL or path."""
    package_dir = Path(package_dir)
    repo = _get_repo()
    prefix = f"{_validate_key(key)}/package"
    if os.environ.get("SPACES_ZERO_GPU") and multiprocessing.current_process().daemon:
        raise PackageError("Upload after the GPU function has returned: inside it, the upload would spend GPU time.")
    if not (manifest := read_manifest(package_dir)):
        raise PackageError(f"{package_dir} has no manifest, so it was never verified and is not uploaded.")
    with _translate_manifest_errors(package_dir / MANIFEST_FILE):
        if f"/{manifest['runtime']}/" not in key:
            raise PackageError(f"The package was built for {manifest['runtime']} and does not belong under {key}.")
        for name in manifest["stacks"]:
            _open_package(package_dir, name, manifest["stacks"])
    if isinstance(repo, str) and not huggingface_hub.get_token():
        raise PackageError(f"Set HF_TOKEN to a token that may write to {repo}.")

    def check_overwrite(files: list[str], download: Callable[[str], str | Path]) -> None:
        if replace or not any(file.startswith(f"{prefix}/") for file in files):
            return
        path = f"{prefix}/{MANIFEST_FILE}"
        if path not in files or _parse_manifest(Path(download(path))).get("fingerprint") != manifest["fingerprint"]:
            raise PackageError(f"{repo} already has a package with another fingerprint at {key}; ask to replace it.")

    with _translate_repo_errors(repo):
        if isinstance(repo, Path):
            check_overwrite(_list_files(repo), repo.joinpath)
            with _stage_package(repo / key) as staging_dir:
                shutil.copytree(package_dir, staging_dir)
            return str(repo / prefix)
        return _commit_to_hub(repo, package_dir, key, check_overwrite)


def _commit_to_hub(repo: str, package_dir: Path, key: str, check_overwrite: Callable[..., None]) -> str:
    """Replace `<key>/package` in one commit, which fails if the repo has changed since `check_overwrite`."""
    api = huggingface_hub.HfApi()
    repo_type = _get_repo_type()
    prefix = f"{key}/package"
    api.create_repo(repo, repo_type=repo_type, private=True, exist_ok=True)
    head = api.repo_info(repo, repo_type=repo_type).sha
    files = _list_files(repo, head)
    check_overwrite(files, partial(api.hf_hub_download, repo, repo_type=repo_type, revision=head))
    added = {f"{prefix}/{file}": package_dir / file for file in _list_files(package_dir)}
    obsolete = [file for file in files if file.startswith(f"{prefix}/") and file not in added]
    operations: list[Any] = [huggingface_hub.CommitOperationDelete(file) for file in obsolete]
    operations += [huggingface_hub.CommitOperationAdd(file, path) for file, path in added.items()]
    info = api.create_commit(repo, operations, commit_message=f"Add {key}", repo_type=repo_type, parent_commit=head)
    return info.commit_url


def _download_package(key: str, fallback: Path | None) -> Path:
    repo = repo_dir = _get_repo(fallback)
    if isinstance(repo, str):
        with _translate_repo_errors(repo):
            options: dict[str, Any] = {"repo_type": _get_repo_type(), "revision": _get_env("H3_AOTI_REVISION") or None}
            repo_dir = huggingface_hub.snapshot_download(repo, allow_patterns=f"{key}/package/*", **options)
    if not (package_dir := Path(repo_dir) / key / "package").is_dir():
        raise PackageError(f"{repo} does not have it")
    return package_dir


def _get_repo(fallback: Path | None = None) -> str | Path:
    """Return a Hub id, or the path of a local repo."""
    if repo := _get_env("H3_AOTI_REPO"):
        return Path(repo).expanduser() if repo.startswith(("/", ".", "~")) or Path(repo).is_dir() else repo
    if fallback is None:
        raise PackageError("H3_AOTI_REPO is not set")
    return fallback


def _list_files(repo: str | Path, revision: str | None = None) -> list[str]:
    if isinstance(repo, Path):
        return [path.relative_to(repo).as_posix() for path in repo.rglob("*") if path.is_file()]
    return huggingface_hub.list_repo_files(repo, repo_type=_get_repo_type(), revision=revision)


@contextmanager
def _translate_repo_errors(repo: str | Path) -> Iterator[None]:
    try:
        yield
    except PackageError:
        raise
    except Exception as error:  # the Hub client's errors share no base class across its versions
        # Users see this in the status, so strip tokens and the signatures of download URLs.
        reason = re.sub(r"\?\S+|Bearer \S+", "", " ".join(str(error).split()))
        raise PackageError(f"{repo} could not be used ({reason[:300]})") from error
