"""A stage's dataset as stacked tensors: built once on all cores, then kept on the device, where batches are sampled."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

TensorDict = Mapping[str, Tensor]  # all tensors have the same first dimension

_LOADER_BATCH_SIZE = 16
_MIN_ITEMS_PER_WORKER = 256  # fewer do not repay starting a process


def build_dataset[T](make_item: Callable[[T], TensorDict], inputs: Sequence[T], device: torch.device) -> TensorDict:
    """Stack `make_item(x)` for each x of `inputs`."""
    # Fork only: a spawned worker would receive each of the thousands of tensors that `make_item` holds as a file.
    max_workers = torch.get_num_threads() if sys.platform == "linux" else 0
    num_workers = min(max_workers, len(inputs) // _MIN_ITEMS_PER_WORKER)
    loader: DataLoader[T] = DataLoader(
        inputs,  # type: ignore[arg-type]
        _LOADER_BATCH_SIZE,
        num_workers=num_workers,
        collate_fn=partial(_collate_items, make_item),
        multiprocessing_context="fork" if num_workers else None,
    )
    batches = [{name: values.to(device, copy=True) for name, values in batch.items()} for batch in loader]
    return {name: torch.cat([batch.pop(name) for batch in batches]) for name in list(batches[0])}


def _collate_items[T](make_item: Callable[[T], TensorDict], inputs: Sequence[T]) -> TensorDict:
    return default_collate(list(map(make_item, inputs)))


def sample_batch(dataset: TensorDict, batch_size: int) -> TensorDict:
    """Sample items with replacement. `batch_size` is capped at the dataset's length."""
    first = next(iter(dataset.values()))
    indices = torch.randint(len(first), (min(batch_size, len(first)),), device=first.device)
    return {name: values[indices] for name, values in dataset.items()}
