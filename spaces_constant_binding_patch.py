"""The adapter to AOTInductor's internals: compiles one weightless archive, and runs it on any block's weights.

torch and the `spaces` loader bind whatever names match and check nothing else. A constant left unbound is a segfault,
and a tensor of another dtype, shape or stride is read as garbage. So the archive's own table of constants and inputs is
parsed first, from the C++ source that it contains, and each call is checked against that table before native code runs.
"""

import fcntl
import io
import json
import math
import os
import platform
import re
import shutil
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from unittest import mock

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

ALIASES_FILE = "constant_aliases.json"
UNBOUNDED = 2**63 - 1
IN_USE_MARKER = ".h3-aoti-in-use"


class PackageError(RuntimeError):
    """A package that cannot be built, found, opened or bound. The message is written for the operator."""


class OutOfRangeError(PackageError):
    """The package is valid, but was not built for this call."""


@dataclass(frozen=True)
class ConstantSpec:
    weight: str  # the name in `get_block_tensors`
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass(frozen=True)
class InputSpec:
    dtype: str
    shape: Sequence[int | str]  # a size or a dimension name; a name has one size throughout a call


def get_dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def get_block_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return the module's current tensors, unregistered attributes included, under the names that export uses."""
    tensors: dict[str, Tensor] = {}
    for name, value in (vars(module) | module._parameters | module._buffers).items():
        if not isinstance(value, Tensor):
            continue
        if is_traceable_wrapper_subclass(value):  # named as torch's `unwrap_tensor_subclass_parameters` names them
            for index, inner in enumerate(_iter_inner_tensors(value)):
                tensors[f"{prefix}parametrizations.{name}.original{index}"] = inner
        else:
            tensors[prefix + name] = value
    for name, child in module._modules.items():
        if child is not None:
            tensors |= get_block_tensors(child, f"{prefix}{name}.")
    return tensors


def _iter_inner_tensors(tensor: Any) -> Iterator[Tensor]:
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _iter_inner_tensors(getattr(tensor, name))
    else:
        yield tensor


def unwrap_tensor_subclasses(module: nn.Module) -> nn.Module:
    """Replace quantized parameters with their inner tensors, in place, so that an export has only ordinary weights."""
    from torch._functorch._aot_autograd.subclass_parametrization import unwrap_tensor_subclass_parameters

    return unwrap_tensor_subclass_parameters(module)


class Package:
    """One `package.pt2`. The constructor runs no native code; the first call in each process loads the library."""

    def __init__(self, path: Path) -> None:
        try:
            # Kept in memory, so a worker forked later loads what was checked here even if the file is replaced.
            self.archive = path.read_bytes()
            with zipfile.ZipFile(io.BytesIO(self.archive)) as archive:
                if corrupt := archive.testzip():
                    raise ValueError(f"wrong checksum for {corrupt}")
                source = _read_member(archive, "wrapper.cpp")
                self.device_type: str = json.loads(_read_member(archive, "wrapper_metadata.json"))["AOTI_DEVICE_KEY"]
            aliases = path.with_name(ALIASES_FILE)
            self.constants = _parse_constants(source, json.loads(aliases.read_text()) if aliases.exists() else {})
            self.inputs, self.ranges = _parse_inputs(source)
        except Exception as error:  # a corrupt header makes zipfile and its codecs raise errors of many classes
            raise PackageError(f"{path} is not a readable package ({error})") from error
        self.unused_weights: Collection[str] = ()  # in the exported block, but not read by its graph
        self._loaded: dict[tuple[int, torch.device], _LoadedArchive] = {}

    def __deepcopy__(self, memo: dict) -> "Package":
        return self

    def match_constants(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Map every constant to a tensor of its dtype, shape and strides, or raise. Reads no tensor's values."""
        bound = {}
        for fqn, constant in self.constants.items():
            tensor = tensors.get(constant.weight)
            if tensor is None:
                raise PackageError(f"the block has no weight for the package's constant {constant.weight}")
            if get_dtype_name(tensor) != constant.dtype or tensor.shape != constant.shape:
                raise PackageError(
                    f"{constant.weight} is {get_dtype_name(tensor)} {list(tensor.shape)} in the block "
                    f"and {constant.dtype} {list(constant.shape)} in the package"
                )
            if tensor.stride() != constant.stride and any(
                size > 1 and actual != expected
                for size, actual, expected in zip(constant.shape, tensor.stride(), constant.stride, strict=True)
            ):
                raise PackageError(f"{constant.weight} has strides {tensor.stride()}, not {constant.stride}")
            bound[fqn] = tensor
        for name in tensors.keys() - {constant.weight for constant in self.constants.values()}:
            if isinstance(tensors[name], nn.Parameter) and name not in self.unused_weights:
                raise PackageError(f"the package would ignore the block's weight {name}")
        return bound

    def check_inputs(self, inputs: Sequence[Tensor]) -> None:
        if len(inputs) != len(self.inputs):
            raise OutOfRangeError(f"the call has {len(inputs)} tensors and the package takes {len(self.inputs)}")
        sizes: dict[str, int] = {}
        for index, (tensor, expected) in enumerate(zip(inputs, self.inputs, strict=True)):
            matches = get_dtype_name(tensor) == expected.dtype and tensor.ndim == len(expected.shape)
            if not matches or any(
                size != (sizes.setdefault(dim, size) if isinstance(dim, str) else dim)
                for size, dim in zip(tensor.shape, expected.shape, strict=True)
            ):
                raise PackageError(
                    f"input {index} is {get_dtype_name(tensor)} {list(tensor.shape)} "
                    f"and the package takes {expected.dtype} {list(expected.shape)}"
                )
        for name, size in sizes.items():
            min_size, max_size = self.ranges[name]
            if not min_size <= size <= max_size:
                raise OutOfRangeError(
                    f"{name} is {size:,}, outside the package's range of {min_size:,} to {max_size:,}"
                )

    def __call__(self, tensors: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Run the block whose weights are `tensors`. Binding is by pointer, so it is repeated at every call."""
        self.check_inputs(inputs)
        bound = self.match_constants(tensors)
        device = inputs[0].device
        if device.type != self.device_type:
            raise PackageError(f"the package runs on {self.device_type} and the call is on {device}")
        for name, tensor in (*enumerate(inputs), *bound.items()):
            if tensor.device != device:
                raise PackageError(f"tensor {name} is on {tensor.device} and the call is on {device}")
        if device.type == "cuda" and any(tensor.data_ptr() % 16 for tensor in bound.values()):
            raise PackageError("a weight is not aligned to 16 bytes, which the compiled kernels assume")
        # A fork gets its own loader and lock. It keeps its parent's too: freeing one deletes its extracted files.
        key = os.getpid(), device
        loaded = self._loaded.get(key) or self._loaded.setdefault(key, _LoadedArchive(self.archive, device))
        return loaded.run(bound, [tensor.contiguous() for tensor in inputs])


class _LoadedArchive:
    """An archive's library in one process, on one device. It is loaded at the first run."""

    def __init__(self, archive: bytes, device: torch.device) -> None:
        self.archive, self.device = archive, device
        self.lock = threading.Lock()  # a binding belongs to the loader, so binding and running must be atomic
        self.loader: Any = None
        self.placeholders: dict[str, Any] = {}
        self.load_error: str | None = None

    def _load_library(self, bound: Mapping[str, Tensor]) -> None:
        existing = _find_extraction_directories()
        index = -1 if self.device.index is None else self.device.index
        with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
            file.write(self.archive)
            file.flush()
            # Not `aoti_load_package`: that runs the C++ compiler to probe the CPU, which here would be GPU time.
            # True is `run_single_threaded`; without it every call waits for the GPU to finish the one before.
            loader = torch._C._aoti.AOTIModelPackageLoader(file.name, "model", True, 1, index)
        self.lock_files = [_lock_directory(directory) for directory in _find_extraction_directories() - existing]
        if mismatched := set(loader.get_constant_fqns()) ^ set(bound):
            raise PackageError(f"its code and its table of constants disagree on {sorted(mismatched)}")
        # The loader never releases a tensor that it was given, so offloaded weights would also stay on the GPU.
        # It gets placeholders instead, which alias a block's weights only during a call.
        with torch.inference_mode(False):
            self.placeholders = {fqn: torch.empty(0, dtype=t.dtype, device=self.device) for fqn, t in bound.items()}
        self.loader = loader

    def run(self, bound: dict[str, Tensor], inputs: list[Tensor]) -> Tensor:
        with self.lock:
            if self.loader is None and self.load_error is None:
                try:
                    self._load_library(bound)
                except (RuntimeError, OSError) as error:
                    self.load_error = f"the package failed to open: {_get_first_line(error)}"
            if self.load_error:
                raise PackageError(self.load_error)
            try:
                for fqn, placeholder in self.placeholders.items():
                    placeholder.set_(bound[fqn].detach())
                # The flags are `use_inactive`, `check_full_update` and `user_managed` (bind by pointer).
                self.loader.load_constants(self.placeholders, False, True, True)
                return self.loader.boxed_run(inputs)[0]
            except RuntimeError as error:
                raise PackageError(f"the package failed to run: {_get_first_line(error)}") from error
            finally:
                for placeholder in self.placeholders.values():
                    placeholder.set_()


def _get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _find_extraction_directories() -> set[Path]:
    """Return the temporary directories from which torch has loaded archives into this process."""
    maps = Path("/proc/self/maps")
    pattern = r" (/\S+/(?:aotinductor_)?\w{6})/[^/\s]+/data/aotinductor/model/\S+\.so$"
    return set(map(Path, re.findall(pattern, maps.read_text(), re.MULTILINE))) if maps.exists() else set()


def _lock_directory(directory: Path) -> IO[bytes]:
    """Mark `directory` as in use while the returned file is open, and delete those whose process has died.

    torch removes its directory at exit, but a ZeroGPU worker is killed, so each worker would leave one behind.
    """
    for marker in directory.parent.glob(f"*/{IN_USE_MARKER}"):
        with suppress(OSError), marker.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(marker.parent)
    temp_path = directory / f"{IN_USE_MARKER}.new"
    lock_file = temp_path.open("wb")
    fcntl.flock(lock_file, fcntl.LOCK_EX)
    temp_path.rename(directory / IN_USE_MARKER)
    return lock_file


def _read_member(archive: zipfile.ZipFile, suffix: str) -> str:
    names = [name for name in archive.namelist() if name.endswith(suffix)]
    if len(names) != 1:
        raise ValueError(f"it has {len(names)} files named *{suffix}")
    return archive.read(names[0]).decode()


def _parse_constants(source: str, aliases: Mapping[str, str]) -> dict[str, ConstantSpec]:
    """Parse lines such as `constants_info_[0].shape = {64, 32};`."""
    table: dict[str, dict[str, str]] = {}
    for index, field, value in re.findall(r"constants_info_\[(\d+)\]\.(\w+) = (.*);", source):
        table.setdefault(index, {})[field] = value.strip('"')
    names = dict(aliases)
    return {
        row["original_fqn"]: ConstantSpec(
            weight=names.get(row["original_fqn"], row["original_fqn"]),
            dtype=row["dtype"].rpartition("dtype_")[2].rstrip("()"),
            shape=tuple(map(int, re.findall(r"\d+", row["shape"]))),
            stride=tuple(map(int, re.findall(r"\d+", row["stride"]))),
        )
        for row in table.values()
    }


def _parse_inputs(source: str) -> tuple[list[InputSpec], dict[str, tuple[int, int]]]:
    """Parse the checks that the archive runs only under AOTI_RUNTIME_CHECK_INPUTS, and reports only on stderr."""
    inputs, ranges = [], {}
    for index, (name, dtype) in enumerate(re.findall(r"(\w+)_expected_dtype = aoti_torch_dtype_(\w+)\(\)", source)):
        static_sizes = {
            int(axis): int(size) for size, axis in re.findall(rf"if \((\d+) != {name}_size\[(\d+)\]\)", source)
        }
        bounds = {
            (int(axis), side): int(size)
            for axis, side, size in re.findall(rf"if \({name}_size\[(\d+)\] ([<>]) (\d+)\)", source)
        }
        shape: list[int | str] = []
        for axis in range(1 + max([*static_sizes, *(axis for axis, _ in bounds)], default=-1)):
            label = f"axis {axis} of input {index}"
            min_size, max_size = bounds.get((axis, "<"), 1), bounds.get((axis, ">"), UNBOUNDED)
            ranges[label] = (static_sizes[axis], static_sizes[axis]) if axis in static_sizes else (min_size, max_size)
            shape.append(label)
        for stride, axis in re.findall(rf"if \((\d+) != {name}_stride\[(\d+)\]\)", source):
            contiguous_stride = math.prod(static_sizes.get(later, 0) for later in range(int(axis) + 1, len(shape)))
            if int(stride) != contiguous_stride and static_sizes.get(int(axis)) != 1:
                raise ValueError(f"its input {index} was not contiguous at export")
        inputs.append(InputSpec(dtype, shape))
    if not inputs:
        raise ValueError("it describes no inputs")
    return inputs, ranges


# Compiling

_applied_patches: set[str] = set()  # per process, since Inductor caches compiled kernels between builds


@contextmanager
def _patch_and_check(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace `owner.name` with `replacement(original, ...)`. Raise if Inductor has never called the replacement."""
    original = getattr(owner, name)

    def call_replacement(*args: Any, **kwargs: Any) -> Any:
        _applied_patches.add(name)
        return replacement(original, *args, **kwargs)

    with mock.patch.object(owner, name, call_replacement):
        yield
    if name not in _applied_patches:
        raise PackageError(f"torch {torch.__version__} bypassed the patch of {owner.__name__}.{name}")


@contextmanager
def _use_portable_flags() -> Iterator[dict[str, Any]]:
    """Yield Inductor options, and patch its C++ flags, for host code that loads on any x86 server."""
    from torch._inductor import cpp_builder

    is_x86 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT"

    # No option does either in every version: `cpp.march` came with 2.13, and the linker flags have none.
    def get_flags(original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[list[str], list[str]]:
        cflags, ldflags = original(*args, **kwargs)
        cflags = ["march=x86-64-v3" if is_x86 and flag == "march=native" else flag for flag in cflags]
        # The library would request an executable stack, and glibc 2.41 refuses to load one that does.
        return cflags, [*ldflags, "Wl,-z,noexecstack"] if sys.platform == "linux" else ldflags

    with _patch_and_check(cpp_builder, "_get_optimization_cflags", get_flags):
        yield {"cpp.simdlen": 256, "cpp.vec_isa_ok": True} if is_x86 else {}  # AVX2, and no ISA probing


@contextmanager
def _patch_triton(lock_path: Path) -> Iterator[dict[str, Any]]:
    """Restore the `maxnreg` option, which Inductor drops, from a constexpr of that name. Serialize its autotuning."""
    import triton
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def compile_kernel(original: Callable[..., Any], source: Any, options: dict | None = None, **kwargs: Any) -> Any:
        if "maxnreg" in (names := source.fn.arg_names):
            options = (options or {}) | {"maxnreg": source.constants[names.index("maxnreg"),]}
        return original(source, options=options, **kwargs)

    autotune = FileLock(lock_path)(CachingAutotuner.benchmark_all_configs)
    with (
        mock.patch.object(CachingAutotuner, "benchmark_all_configs", autotune),
        _patch_and_check(triton, "compile", compile_kernel),
    ):
        yield {"compile_threads": 1}  # kernels must compile in this process, where the patch is


@torch.no_grad()
def compile_archive(exported: ExportedProgram, path: Path, lock_path: Path, has_manifest: bool) -> Package:
    """Write a weightless archive to `path`. Processes with the same `lock_path` never autotune at the same time."""
    if anonymous := exported.graph_signature.lifted_tensor_constants:
        raise PackageError(
            f"The export holds tensors that no block can supply ({', '.join(anonymous)}). Register them as buffers, "
            "and export a block whose `forward` was never assigned."
        )
    if len(exported.graph_signature.user_outputs) != 1:
        raise PackageError("A compiled block must return one tensor.")
    on_gpu = any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in pytree.tree_leaves(exported.example_inputs))
    options = {
        "aot_inductor.package_constants_in_so": False,
        "always_keep_tensor_constants": True,  # these two keep the exported block's values out of the code
        "joint_graph_constant_folding": False,
        # They save more than they cost only where the kernels are C++ too. Inductor hashes them with openssl.
        "aot_inductor.precompile_headers": not on_gpu and shutil.which("openssl") is not None,
        "aot_inductor.check_lowerbound": not has_manifest,  # export raises a lower bound of 1 to 2
    }
    path.parent.mkdir(parents=True)
    try:
        with ExitStack() as patches:
            options |= patches.enter_context(_use_portable_flags())
            if on_gpu:
                options |= patches.enter_context(_patch_triton(lock_path))
            torch._inductor.aoti_compile_and_package(exported, package_path=str(path), inductor_configs=options)
    except Exception as error:
        raise PackageError(f"{path.parent.name} could not be compiled: {error}") from error
    return Package(path)
