"""The unit of offloading: the tensors of one block, or all other tensors of a component."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from h3_engine.offload.h2d_copier import HostToDeviceCopier, Transfer
from h3_engine.offload.policy import OUTER

Initializer = Callable[[Mapping[str, Tensor]], None]  # fills tensors in place, keyed by their names in the component


@dataclass
class ParameterGroup:
    """Parameters and buffers that are offloaded together.

    States: on host, copying (`transfer` is set), resident. Modules reference the GPU tensors only when resident.
    """

    owners: dict[str, tuple[dict[str, Any], str]]  # for each tensor: its module's `_parameters` or `_buffers`, and key
    host_tensors: dict[str, Tensor]  # meta tensors where `initializer` generates the values
    initializer: Initializer | None = None
    device_tensors: dict[str, Tensor] | None = None
    transfer: Transfer | None = None
    releases_pages: bool = False  # whether `host_tensors` leave the page cache after each copy

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.host_tensors.values())

    @property
    def is_resident(self) -> bool:
        return self.device_tensors is not None and self.transfer is None

    @torch.inference_mode(False)  # the device tensors outlive the request, and another thread fills them
    def start_copy(self, device: torch.device, copier: HostToDeviceCopier) -> None:
        """Allocate the device tensors and queue their copy. The group must be on the host."""
        sources = self.host_tensors
        targets = {name: torch.empty(x.shape, dtype=x.dtype, device=device) for name, x in sources.items()}
        pairs = [(x.contiguous(), targets[name]) for name, x in sources.items() if not x.is_meta]
        self.transfer = copier.submit(pairs, self.releases_pages)
        self.device_tensors = targets

    @torch.inference_mode(False)
    def wait_for_copy(self, copier: HostToDeviceCopier) -> None:
        """Make the group resident, if it is copying."""
        if self.transfer is None or self.device_tensors is None:
            return
        try:
            copier.wait(self.transfer)
            # Not in `start_copy`: later groups would be allocated in its freed temporaries, and fragment memory.
            if self.initializer is not None:
                self.initializer(
                    {name: self.device_tensors[name] for name, x in self.host_tensors.items() if x.is_meta}
                )
        except Exception:
            self.evict(copier)  # so that the next request retries
            raise
        self._assign_tensors(self.device_tensors)
        self.transfer = None

    def evict(self, copier: HostToDeviceCopier) -> None:
        """Free the device tensors. Weights are read-only, so nothing is copied back."""
        if self.transfer is not None:
            copier.cancel(self.transfer)
        if self.device_tensors is not None:
            self.transfer = self.device_tensors = None
            self._assign_tensors(self.host_tensors)

    def _assign_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for name, (registry, key) in self.owners.items():
            tensor = tensors[name]
            needs_wrapping = isinstance(registry[key], nn.Parameter) and not isinstance(tensor, nn.Parameter)
            registry[key] = nn.Parameter(tensor, requires_grad=False) if needs_wrapping else tensor


def group_parameters(component: nn.Module, initializer: Initializer | None = None) -> dict[int, ParameterGroup]:
    """Return a group for each block index and for OUTER. Non-persistent buffers are included."""
    groups = {index: ParameterGroup({}, {}, initializer) for index in range(OUTER, len(get_blocks(component)))}
    for path, module in component.named_modules():
        group = groups[int(path.split(".")[1]) if path.startswith("blocks.") else OUTER]
        for registry in (module._parameters, module._buffers):
            for key, tensor in registry.items():
                if tensor is not None:
                    name = f"{path}.{key}".lstrip(".")
                    group.owners[name], group.host_tensors[name] = (registry, key), tensor
    return groups


def get_blocks(component: nn.Module) -> list[nn.Module]:
    return list(getattr(component, "blocks", ()))
