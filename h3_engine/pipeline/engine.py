"""The loaded weights and the state that outlives a request."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from h3_engine.distributed.env import get_rank
from h3_engine.kernels.backend import KernelBackend
from h3_engine.kernels.configs import KernelConfig
from h3_engine.model.registry import set_backend
from h3_engine.pipeline.embedding_store import EmbeddingStore
from h3_engine.pipeline.lora_manager import LoraManager
from h3_engine.settings import Precision
from h3_engine.weights.addons import Addon
from h3_engine.weights.load import Weights


@dataclass(eq=False)
class Engine:
    weights: Weights
    device: torch.device
    precision: Precision
    backend: KernelBackend
    fixed_length: int | None = None  # the sequence length of a compiled package that accepts only one
    sequence_parallel: bool = False  # all ranks run the same task together, and only rank 0 yields frames and audio
    read_bytes_per_second: float | None = None  # of the weight files, if a server has measured it
    has_finished_run: bool = False  # after the first run, Triton's kernels are cached on disk
    is_tuned: bool = False  # whether the launch configuration for uncompiled blocks has been chosen
    latent_rgb_factors: np.ndarray | None = None  # fitted by the first run with previews
    prompt_cache: OrderedDict[str, Tensor] = field(default_factory=OrderedDict)  # an LRU of text encoder outputs
    embedding_store: EmbeddingStore | None = None  # the disk cache behind `prompt_cache`
    get_preview_decoder: Callable[[], Addon | None] = lambda: None  # may download it, so not for a GPU worker
    lora_manager: LoraManager = field(init=False)

    def __post_init__(self) -> None:
        self.lora_manager = LoraManager(self.weights, self.device)

    def set_kernel_config(self, config: KernelConfig) -> None:
        """Launch the Triton kernels of every component with `config`."""
        backend: Any = self.backend
        self.backend = replace(backend, config=config)
        for component in self.weights.components.values():
            set_backend(component, self.backend)

    @property
    def is_secondary_rank(self) -> bool:
        return self.sequence_parallel and get_rank() != 0
