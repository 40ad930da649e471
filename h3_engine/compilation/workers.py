"""How many stacks this machine can compile at once."""

import psutil
import torch

# A worker runs Inductor and up to two C++ compilers, and holds torch, one block and its example inputs.
CORES_PER_WORKER = 2
HOST_BYTES_PER_WORKER = 6 * 2**30


def get_max_build_workers() -> int:
    """Return the number of workers that fit the cores and the available memory. With 1, no subprocess is started."""
    by_cores = torch.get_num_threads() // CORES_PER_WORKER
    by_memory = psutil.virtual_memory().available // HOST_BYTES_PER_WORKER
    return max(1, min(by_cores, by_memory))
