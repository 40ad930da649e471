"""Loads a checkpoint's components into host memory, where they stay until a request needs them on the GPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from h3_engine.errors import CheckpointError, InputError
from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.model.addons import AddonName, create_empty_addon
from h3_engine.model.registry import create_empty_component
from h3_engine.model.transformer import Transformer
from h3_engine.offload.host_memory import get_host_memory_bytes
from h3_engine.offload.manager import OffloadManager
from h3_engine.settings import Settings
from h3_engine.utils.progress import ProgressCallback
from h3_engine.weights.addons import Addon
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.conversion.converter import convert_checkpoint
from h3_engine.weights.conversion.rules import BASIS_KEY
from h3_engine.weights.folds import ExtraFold, FoldRequest, build_extra_fold, resize_fold
from h3_engine.weights.manifest import read_manifest
from h3_engine.weights.random_init import RandomInitializer
from h3_engine.weights.store import assign_tensors, list_complete_folds, list_component_files, map_tensors

_PROCESS_BYTES = 8 * 2**30  # host memory for the libraries, decoded media and LoRA files

# (component, the module to fill unless it is loaded, folds to convert, task_progress) -> the component's extra folds
DeferredLoader = Callable[[str, nn.Module | None, Sequence[FoldRequest], ProgressCallback | None], dict[str, ExtraFold]]


class Weights:
    """The loaded components. `offload_manager` is None when stored weights run on the CPU, where they already are."""

    def __init__(
        self,
        components: dict[str, nn.Module],
        offload_manager: OffloadManager | None,
        store: Path | None = None,
        extra_folds: Mapping[str, dict[str, ExtraFold]] | None = None,
        load_later: DeferredLoader | None = None,
        create_addon: Callable[[AddonName], nn.Module] | None = None,
    ) -> None:
        self.components = components
        self.offload_manager = offload_manager
        self.store = store
        self._extra_folds = dict(extra_folds or {})  # has a key for each loaded component of a store
        self._load_later = load_later
        self._create_addon = None if create_addon is None else cache(create_addon)
        self._loaded_addons: dict[str, Addon] = {}

    def get_addon(self, name: AddonName) -> nn.Module:
        """Return the add-on's one module. It is on the meta device until `load_addon`, but can be patched before."""
        assert self._create_addon is not None
        return self._create_addon(name)

    def load_addon(self, addon: Addon) -> None:
        """Map `addon` and make it the component `addon.name`, in place of any other weights for that name."""
        name, manager = addon.name, self.offload_manager
        if self._loaded_addons.get(name) == addon:
            return
        if self._loaded_addons.pop(name, None) is not None and manager is not None:
            manager.remove_component(name)
        module = self.get_addon(name)
        if addon.path is not None:
            assign_tensors(module, map_tensors([addon.path]), f"{name} in {addon.path}")
        self.components[name] = module
        self._extra_folds[name] = {}
        self._loaded_addons[name] = addon
        if manager is not None:
            manager.add_component(name, RandomInitializer(name, module, seed=0) if addon.path is None else None)

    def prepare_component(
        self, name: str, folds: Sequence[FoldRequest] = (), task_progress: ProgressCallback | None = None
    ) -> None:
        """Download, convert and map component `name` if it was deferred, and convert those `folds` that it lacks.

        `task_progress` gets each line, like the loader's callback. If it raises, the next call resumes the conversion.
        """
        if self._load_later is None or name not in self.components:
            return
        is_loaded = name in self._extra_folds
        if is_loaded and all(fold.digest in self._extra_folds[name] for fold in folds):
            return
        self.evict()  # conversion uses the GPU
        module = None if is_loaded else self.components[name]
        self._extra_folds[name] = self._load_later(name, module, folds, task_progress)
        if self.offload_manager is not None and not is_loaded:
            self.offload_manager.remove_component(name)  # its groups hold the meta tensors
            self.offload_manager.add_component(name)

    def on_device(self, name: str, working_bytes: int, then: str | None = None) -> AbstractContextManager[Any]:
        """Yield component `name`, ready to run, with `working_bytes` left free. Prefetch the component `then`.

        Blocks may still be copying; each waits for its weights when it is called. Calls may be nested.
        """
        if name not in self.components:
            raise InputError(f"This checkpoint has no {name}.")
        for component in filter(None, (name, then)):
            self.prepare_component(component)
        if self.offload_manager is None:
            return nullcontext(self.components[name])
        return self.offload_manager.on_device(name, working_bytes, prefetch=then)

    def get_extra_folds(self, component: str) -> dict[str, ExtraFold]:
        """Return the CPU folds by `FoldRequest.digest`. Copy one to the GPU: `Module.to` would leave it there."""
        return dict(self._extra_folds.get(component, {}))

    @property
    def copied_bytes(self) -> int:
        """The cumulative size of the weights copied to the device."""
        return 0 if self.offload_manager is None else self.offload_manager.copied_bytes

    def is_offloaded(self, name: str) -> bool:
        """Return whether any weights of component `name` are not on the device, so that their addresses may change."""
        return self.offload_manager is not None and self.offload_manager.is_offloaded(name)

    def can_reserve(self, name: str, working_bytes: int) -> bool:
        """Return whether `on_device` can leave `working_bytes` free."""
        return self.offload_manager is None or self.offload_manager.can_reserve(name, working_bytes)

    def prepare_block(self, name: str, block_index: int) -> None:
        """Wait for a block of a component in use, in order to call its layers directly."""
        if self.offload_manager is not None:
            self.offload_manager.prepare_block(name, block_index)

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Return a contiguous host `tensor` on the components' device."""
        return tensor if self.offload_manager is None else self.offload_manager.copy_to_device(tensor)

    def settle(self) -> None:
        """Wait for pending copies. Needed before reading a block's parameters without calling the block."""
        if self.offload_manager is not None:
            self.offload_manager.synchronize()

    def evict(self) -> None:
        """Free the device memory of all components that are not in use, as in a cold worker."""
        if self.offload_manager is not None:
            self.offload_manager.evict()

    def keep_on_host(self, *names: str) -> None:
        """Make the random components `names` (default: all) copy from host memory like stored ones, for benchmarks."""
        if self.offload_manager is not None:
            self.offload_manager.keep_on_host(*names)


def load_weights(
    checkpoint: Checkpoint,
    settings: Settings,
    progress: ProgressCallback | None = None,
    folds: Sequence[FoldRequest] = (),
    backend: KernelBackend = REFERENCE_BACKEND,
    deferred: Collection[str] = (),
) -> Weights:
    """Download and convert if necessary, then memory-map the store. On a Space it touches no GPU: workers fork.

    The components `deferred` stay on the meta device until `Weights.prepare_component`.
    """
    device = torch.device(settings.device)
    components = {
        name: create_empty_component(name, config, settings.quant, backend)
        for name, config in checkpoint.configs.items()
    }
    create_addon = partial(create_empty_addon, configs=checkpoint.configs, precision=settings.quant, backend=backend)
    if checkpoint.kind == "random":
        if folds:
            raise InputError("H3_MODEL_REPO=random has no AdaLN weights to fold for an adapter; name a checkpoint.")
        initializers = {name: RandomInitializer(name, module, seed=0) for name, module in components.items()}
        return Weights(components, OffloadManager(components, device, initializers), create_addon=create_addon)

    store = convert_checkpoint(checkpoint, settings, progress, folds, omitted=deferred)
    extra_folds = {
        name: _map_component(checkpoint, store, name, module)
        for name, module in components.items()
        if name not in deferred
    }

    def load_later(
        name: str, module: nn.Module | None, folds: Sequence[FoldRequest], task_progress: ProgressCallback | None
    ) -> dict[str, ExtraFold]:
        def report_progress(line: str) -> None:
            for callback in filter(None, (task_progress, progress)):
                callback(line)

        convert_checkpoint(checkpoint, settings, report_progress, folds, omitted=components.keys() - {name})
        return _map_component(checkpoint, store, name, module)

    offload_manager = None if device.type == "cpu" else OffloadManager(components, device)
    if offload_manager is not None and not fits_host_memory(components, get_host_memory_bytes()):
        offload_manager.release_pages_after_copy("text_encoder")
    return Weights(components, offload_manager, store, extra_folds, load_later, create_addon)


def fits_host_memory(components: Mapping[str, nn.Module], host_bytes: int) -> bool:
    """Return whether the page cache can hold the weights of one request, which uses one of the transformers."""
    sizes = {
        name.removesuffix("_ref"): sum(x.nbytes for x in module.parameters()) for name, module in components.items()
    }
    return sum(sizes.values()) + _PROCESS_BYTES <= host_bytes


def _map_component(checkpoint: Checkpoint, store: Path, name: str, module: nn.Module | None) -> dict[str, ExtraFold]:
    """Assign the stored tensors of component `name` to `module`, if there is one, and return its extra folds."""
    if (manifest := read_manifest(store, checkpoint.name)) is None:
        raise CheckpointError(f"Another process is converting {checkpoint.name} again; start once more.")
    if module is not None:
        tensors = map_tensors(list_component_files(store, name, manifest))
        if manifest.merged_loras and isinstance(module, Transformer) and BASIS_KEY in tensors:
            resize_fold(module.fold, len(tensors[BASIS_KEY]))
        assign_tensors(module, tensors, f"{name} in {store}")
    return {
        digest: build_extra_fold(checkpoint.configs[name], map_tensors(paths))
        for digest, paths in list_complete_folds(store, name, manifest).items()
    }
