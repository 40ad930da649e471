"""Decides which weights are on the GPU: one pure function for every GPU size."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate

OUTER = -1  # the block index of all of a component's tensors that are outside its blocks
OFFLOAD_SLOTS = 2  # one offloaded block runs while the next is copied

# A group is the unit of placement: one block, or a component's other tensors. It is resident if it is on the GPU.
GroupKey = tuple[str, int]  # component name, and block index or OUTER


@dataclass(frozen=True)
class Placement:
    evict: tuple[GroupKey, ...]
    load: tuple[GroupKey, ...]  # in order of use
    offloaded_blocks: Mapping[str, tuple[int, ...]]  # by component in use: the blocks copied on every forward pass


def plan_placement(
    sizes: Mapping[GroupKey, int],
    resident: Set[GroupKey],
    lru_order: Sequence[str],
    in_use: Sequence[str],
    free_bytes: int,
    prefetch: str | None = None,
    is_single_pass: bool = False,
) -> Placement:
    """Choose the groups to evict, load and offload.

    `lru_order` lists every component, least recently used first. `in_use` ends with the component that is about to
    run. `free_bytes` is the free GPU memory minus the activation memory to reserve, and may be negative. `prefetch`
    is the component that runs next.

    With `is_single_pass`, `in_use[-1]` runs once, so offloading one of its blocks copies no more than loading it.
    Its blocks are then offloaded before any other component is evicted.
    """
    # Start with every group that is resident or in use. `spare_bytes` is what that leaves, and may be negative.
    required = [key for component in reversed(in_use) for key in _list_groups(sizes, component)]
    retained = {*resident, *required}
    spare_bytes = free_bytes - sum(sizes[key] for key in retained - resident)

    # Remove groups until the rest fits. A removed block of a component in use is offloaded.
    offloaded_blocks: dict[str, list[int]] = {}
    for key in _list_eviction_candidates(sizes, resident, lru_order, in_use, prefetch, is_single_pass):
        if spare_bytes >= 0:
            break
        retained.remove(key)
        spare_bytes += sizes[key]
        component, block_index = key
        if component in in_use:
            if component not in offloaded_blocks:  # reserve the slots that its blocks are copied into
                spare_bytes -= OFFLOAD_SLOTS * sizes[key]
            offloaded_blocks.setdefault(component, []).append(block_index)

    # Fill the spare memory with the first groups of the next component.
    prefetched = []
    if prefetch is not None and prefetch not in in_use:
        missing_groups = [key for key in _list_groups(sizes, prefetch) if key not in retained]
        prefetched = _take_fitting_groups(sizes, missing_groups, spare_bytes)
        retained.update(prefetched)

    return Placement(
        evict=tuple(sorted(resident - retained)),
        load=tuple(key for key in (*required, *prefetched) if key in retained and key not in resident),
        offloaded_blocks={component: tuple(sorted(blocks)) for component, blocks in offloaded_blocks.items()},
    )


def _list_groups(sizes: Mapping[GroupKey, int], component: str) -> list[GroupKey]:
    """Return the component's groups in order of use: OUTER, then its blocks."""
    return sorted(key for key in sizes if key[0] == component)


def _take_fitting_groups(sizes: Mapping[GroupKey, int], keys: Sequence[GroupKey], max_bytes: int) -> list[GroupKey]:
    """Return the longest prefix of `keys` that has at most `max_bytes`."""
    cumulative_bytes = accumulate(sizes[key] for key in keys)
    return [key for key, num_bytes in zip(keys, cumulative_bytes, strict=True) if num_bytes <= max_bytes]


def _list_eviction_candidates(
    sizes: Mapping[GroupKey, int],
    resident: Set[GroupKey],
    lru_order: Sequence[str],
    in_use: Sequence[str],
    prefetch: str | None,
    is_single_pass: bool,
) -> list[GroupKey]:
    """Return the groups that may leave the GPU, the cheapest first. The OUTER group of a component in use may not."""

    def sort_groups(component: str) -> list[GroupKey]:
        return sorted(_list_groups(sizes, component), key=_get_eviction_rank)

    def sort_blocks(component: str) -> list[GroupKey]:
        return [key for key in sort_groups(component) if key != (component, OUTER)]

    idle_components = [component for component in lru_order if component not in in_use]
    idle_components.sort(key=lambda component: component == prefetch)  # last, since it runs next
    idle_groups = [key for component in idle_components for key in sort_groups(component) if key in resident]
    waiting_blocks = [key for component in in_use[:-1] for key in sort_blocks(component)]
    running_blocks = sort_blocks(in_use[-1])
    if is_single_pass:
        running_blocks.sort(key=lambda key: key in resident)  # first those that would have to be copied anyway
        return [*running_blocks, *idle_groups, *waiting_blocks]
    return [*idle_groups, *waiting_blocks, *running_blocks]


def _get_eviction_rank(key: GroupKey) -> tuple[bool, float]:
    """Order a component's groups by a golden-ratio sequence, with OUTER last.

    Any prefix of it is spread evenly over the stack, so each copy overlaps the compute of the blocks before it.
    """
    _, block_index = key
    return block_index == OUTER, -(block_index * (math.sqrt(5) - 1) / 2 % 1)
