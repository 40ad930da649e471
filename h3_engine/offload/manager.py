"""Applies the placement policy: evicts groups, starts copies, and makes each block wait for its weights."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial

import psutil
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from h3_engine.offload.h2d_copier import HostToDeviceCopier
from h3_engine.offload.parameter_group import Initializer, ParameterGroup, get_blocks, group_parameters
from h3_engine.offload.policy import OFFLOAD_SLOTS, OUTER, GroupKey, plan_placement

MARGIN_BYTES = 2**30  # for allocator rounding, library workspaces and lazily loaded kernels
_SINGLE_PASS_COMPONENT = "text_encoder"


def get_free_bytes(device: torch.device) -> int:
    """Return the memory available for weights and activations. The allocator's cache counts as free."""
    if device.type != "cuda":
        return psutil.virtual_memory().available - MARGIN_BYTES
    free, total = torch.cuda.mem_get_info()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    process_limit = int(total * torch.cuda.get_per_process_memory_fraction())
    return min(free + reserved, process_limit) - allocated - MARGIN_BYTES


class OffloadManager:
    """Moves the components' weights to `device` on demand.

    The constructor does not touch the GPU. All compute must run on one stream, which is PyTorch's default.
    """

    def __init__(
        self,
        components: Mapping[str, nn.Module],
        device: torch.device,
        initializers: Mapping[str, Initializer] | None = None,
        get_free_bytes: Callable[[torch.device], int] = get_free_bytes,
    ) -> None:
        self.components, self.device, self._get_free_bytes = components, device, get_free_bytes
        self.groups = {
            (name, block_index): group
            for name, component in components.items()
            for block_index, group in group_parameters(component, (initializers or {}).get(name)).items()
        }
        self.offloaded_blocks: Mapping[str, tuple[int, ...]] = {}
        self.copied_bytes = 0  # cumulative; includes randomly initialized groups
        self._sizes = {key: group.nbytes for key, group in self.groups.items()}
        self._lru_order = list(components)
        self._reservations: list[tuple[str, int]] = []  # (component, activation bytes), innermost `on_device` last
        self._hooks: list[RemovableHandle] = []
        self._lock = threading.RLock()
        # The legacy `weight_norm` recomputes `weight` on every forward pass and keeps it in a plain attribute.
        self._weight_norm_modules = {
            name: [module for module in component.modules() if hasattr(module, "weight_v")]
            for name, component in components.items()
        }

    @cached_property
    def copier(self) -> HostToDeviceCopier:
        return HostToDeviceCopier(self.device)

    @property
    def resident_keys(self) -> set[GroupKey]:
        """The groups that occupy device memory, including those still being copied."""
        return {key for key, group in self.groups.items() if group.device_tensors is not None}

    @contextmanager
    def on_device(self, name: str, activation_bytes: int, prefetch: str | None = None) -> Iterator[nn.Module]:
        """Yield component `name`, ready to run, with `activation_bytes` of device memory left free."""
        weight_norm_bytes = sum(module.get_parameter("weight_v").nbytes for module in self._weight_norm_modules[name])
        reservation = (name, activation_bytes + weight_norm_bytes)
        self._reservations.append(reservation)
        try:
            with self._lock:
                self._apply_placement(name, prefetch)
            yield self.components[name]
        finally:  # no lock here: the garbage collector may close an abandoned generator at any time, on any thread
            self._reservations.remove(reservation)
            for module in self._weight_norm_modules[name]:
                module.weight = module.get_parameter("weight_v").detach().to("meta")

    def add_component(self, name: str, initializer: Initializer | None = None) -> None:
        """Start to manage `components[name]`, which was added after construction and has no weight norm."""
        with self._lock:
            for block_index, group in group_parameters(self.components[name], initializer).items():
                self.groups[name, block_index], self._sizes[name, block_index] = group, group.nbytes
            self._lru_order.append(name)
            self._weight_norm_modules[name] = []

    def remove_component(self, name: str) -> None:
        """Free the device memory of component `name`, which must not be in use, and stop managing it."""
        with self._lock:
            for key in [key for key in self.groups if key[0] == name]:
                self.groups.pop(key).evict(self.copier)
                del self._sizes[key]
            self._lru_order.remove(name)

    def can_reserve(self, name: str, activation_bytes: int) -> bool:
        """Return whether `activation_bytes` fit beside component `name`, with all of its blocks offloaded."""
        with self._lock:
            capacity = self._get_free_bytes(self.device) + sum(self._sizes[key] for key in self.resident_keys)
            return activation_bytes + self._sizes[name, OUTER] + OFFLOAD_SLOTS * self._sizes[name, 0] <= capacity

    def release_pages_after_copy(self, name: str) -> None:
        """Keep the memory-mapped component `name` out of the page cache, so that it displaces no other weights."""
        for group in self._get_groups(name):
            group.releases_pages = True

    def is_offloaded(self, name: str) -> bool:
        """Return whether any weights of component `name` are on the host or still being copied."""
        with self._lock:
            return name in self.offloaded_blocks or not all(group.is_resident for group in self._get_groups(name))

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Copy a contiguous host tensor through the pinned staging buffers."""
        destination = torch.empty_like(tensor, device=self.device)
        self.copier.wait(self.copier.submit([(tensor, destination)]))
        return destination

    def synchronize(self) -> None:
        """Make every group that is being copied resident."""
        with self._lock:
            for group in self.groups.values():
                group.wait_for_copy(self.copier)
            self._update_hooks()

    def evict(self) -> None:
        """Evict all components that are not in use."""
        with self._lock:
            for (name, _), group in self.groups.items():
                if name not in self._get_components_in_use():
                    group.evict(self.copier)
            self._update_hooks()

    @torch.inference_mode(False)
    def keep_on_host(self, *names: str) -> None:
        """Run the initializers of the components `names` (default: all) once, and keep the results in host memory."""
        self.evict()
        for (name, _), group in self.groups.items():
            if group.initializer is not None and (name in names or not names):
                group.start_copy(self.device, self.copier)
                group.wait_for_copy(self.copier)
                group.host_tensors = {key: tensor.cpu() for key, tensor in (group.device_tensors or {}).items()}
                group.initializer = None
                group.evict(self.copier)

    def _get_groups(self, name: str) -> list[ParameterGroup]:
        return [group for (component, _), group in self.groups.items() if component == name]

    def _get_components_in_use(self) -> list[str]:
        """Return each component once, ordered by its innermost reservation."""
        return list(dict.fromkeys(name for name, _ in self._reservations[::-1]))[::-1]

    def _apply_placement(self, name: str, prefetch: str | None) -> None:
        free_bytes = self._get_free_bytes(self.device) - max(size for _, size in self._reservations[:])
        in_use = self._get_components_in_use()
        placement = plan_placement(
            self._sizes,
            self.resident_keys,
            self._lru_order,
            in_use,
            free_bytes,
            prefetch,
            name == _SINGLE_PASS_COMPONENT,
        )
        self._lru_order.sort(key=lambda component: component == name)
        self.offloaded_blocks = placement.offloaded_blocks
        try:
            for key in placement.evict:
                self.groups[key].evict(self.copier)
            if (placement.load or placement.offloaded_blocks) and self.device.type == "cuda":
                # Otherwise weights would be allocated inside cached activation segments, which could not be released.
                torch.cuda.empty_cache()
            for key in placement.load:
                self._start_copy(key)
            for component in placement.offloaded_blocks:
                self._prefetch_offloaded_blocks(component, 0)
            self.copier.prioritize(group.transfer for group in self._get_groups(name) if group.transfer)
            self.groups[name, OUTER].wait_for_copy(self.copier)
        finally:
            self._update_hooks()

    def _start_copy(self, key: GroupKey) -> None:
        if self.groups[key].device_tensors is None:
            self.groups[key].start_copy(self.device, self.copier)
            self.copied_bytes += self._sizes[key]

    def _update_hooks(self) -> None:
        """Hook only the blocks that may have to wait, so that a fully resident forward pass has no overhead."""
        while self._hooks:
            self._hooks.pop().remove()
        for name in self._get_components_in_use():
            for block_index, block in enumerate(get_blocks(self.components[name])):
                if name in self.offloaded_blocks or not self.groups[name, block_index].is_resident:
                    hook = partial(self._pre_forward_hook, name, block_index)
                    self._hooks.append(block.register_forward_pre_hook(hook, prepend=True))

    def _prefetch_offloaded_blocks(self, name: str, block_index: int, is_backward: bool = False) -> None:
        """Fill the slots with the next offloaded blocks from `block_index`, wrapping around to the next forward pass.

        Blocks may be called in any order.
        """

        def get_order(index: int) -> tuple[bool, int]:
            return (index > block_index, abs(index - block_index)) if is_backward else (index < block_index, index)

        upcoming = sorted(self.offloaded_blocks.get(name, ()), key=get_order)
        for index in upcoming[OFFLOAD_SLOTS:]:
            self.groups[name, index].evict(self.copier)
        for index in upcoming[:OFFLOAD_SLOTS]:  # the allocator reuses the memory that was just freed
            self._start_copy((name, index))

    def _pre_forward_hook(self, name: str, block_index: int, *_: object) -> None:
        self.prepare_block(name, block_index)

    def prepare_block(self, name: str, block_index: int, is_backward: bool = False) -> None:
        """Wait for a block of a component in use. Calling the block does this, but a backward pass has no hook."""
        with self._lock:
            self._prefetch_offloaded_blocks(name, block_index, is_backward)
            self._start_copy((name, block_index))  # a no-op unless an earlier copy failed
            self.groups[name, block_index].wait_for_copy(self.copier)
