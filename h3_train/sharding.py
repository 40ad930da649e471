"""FSDP2 sharding of the frozen blocks. A rank holds the full weights of at most the current and the next block.

FSDP's hooks predict the next block from the order of earlier forwards, which is wrong when a rollout or a teacher pass
runs between a forward and its backward. Each block is therefore sharded through a wrapper whose hooks never run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import UnshardHandle, fully_shard

from h3_engine.distributed.env import get_rank, get_world_size
from h3_engine.distributed.group import all_gather_object, translate_collective_errors


class _BlockWrapper(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block


class ShardedBlocks:
    """All ranks must make the same sequence of block calls. Their sequence lengths may differ."""

    def __init__(self, blocks: nn.ModuleList, device: torch.device) -> None:
        mesh = init_device_mesh(device.type, (get_world_size(),))
        # One block at a time is copied from the memory-mapped file to the device, where only the local shard stays.
        self._wrappers: list[Any] = [fully_shard(_BlockWrapper(block), mesh=mesh) for block in blocks]
        self._unsharded: dict[int, UnshardHandle] = {}
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._pre_forward_hook, index))
            block.register_forward_hook(partial(self._post_forward_hook, index))

    def gather_block(self, index: int, prefetch_index: int) -> None:
        """Reshard all other blocks, wait for the weights of block `index`, and start gathering `prefetch_index`."""
        for other_index in self._unsharded.keys() - {index}:
            self._reshard_block(other_index)
        self._start_unshard(index).wait()
        if 0 <= prefetch_index < len(self._wrappers):
            self._start_unshard(prefetch_index)

    def gather_for_backward(self, index: int) -> None:
        self.gather_block(index, prefetch_index=index - 1)

    def _start_unshard(self, index: int) -> UnshardHandle:
        if index not in self._unsharded:
            self._unsharded[index] = self._wrappers[index].unshard(async_op=True)
        return self._unsharded[index]

    def _reshard_block(self, index: int) -> None:
        self._unsharded.pop(index).wait()
        self._wrappers[index].reshard()

    def _pre_forward_hook(self, index: int, *_: object) -> None:
        self.gather_block(index, prefetch_index=index + 1)

    def _post_forward_hook(self, index: int, *_: object) -> None:
        self._reshard_block(index)


def all_reduce_tensors(tensors: Sequence[Tensor]) -> None:
    """Sum `tensors` over the ranks, in place and with one collective."""
    if get_world_size() > 1:
        flat = nn.utils.parameters_to_vector(tensors)
        with translate_collective_errors():
            dist.all_reduce(flat)
        for tensor, summed in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(summed.view_as(tensor))


def map_over_ranks[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Split `items` over the ranks, and return all results on every rank.

    A rank that runs out of items repeats the last one, so that all ranks make the same number of block calls.
    """
    world_size = get_world_size()
    indices = (min(start + get_rank(), len(items) - 1) for start in range(0, len(items), world_size))
    results_by_rank = all_gather_object([function(items[index]) for index in indices])
    return [results_by_rank[index % world_size][index // world_size] for index in range(len(items))]
