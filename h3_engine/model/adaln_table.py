"""Pruned AdaLN: a table of coordinates over t in [0, 1] replaces the time embedder as every AdaLN layer's input.

An adapter's AdaLN factors are valid only for the input that they were trained on. Where the model has another input,
the adapter carries a table of its own input. This is exact, and includes the constant term of the change of basis.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TABLE_NAME = "adaln_t_table"
TABLE_SHAPE_KEY = "adaln_table_shape"  # the config key that marks a pruned transformer: [grid points, width]
MAX_TABLE_WIDTH = 64
PUBLISHED_TABLE_WIDTH = 8
OUTPUT_LAYER = -1  # AdaLN layers are indexed by block; this is the index of norm_out.linear
_FIT_RTOL = 1e-5  # the singular values of the published tables span a ratio of 3e-4


def is_pruned(config: Mapping[str, Any]) -> bool:
    return TABLE_SHAPE_KEY in config


def get_adaln_width(config: Mapping[str, Any]) -> int:
    """Return `in_features` of the transformer's AdaLN layers."""
    return config[TABLE_SHAPE_KEY][1] if is_pruned(config) else config["time_embed_dim"]


def interpolate_table(table: Tensor, timesteps: Tensor) -> Tensor:
    """Return (timesteps, width). The rows of `table` are for evenly spaced timesteps from 0 to 1."""
    position = timesteps.float().clamp(0, 1) * (len(table) - 1)
    row = position.long().clamp_max(len(table) - 2)
    return torch.lerp(table[row], table[row + 1], (position - row)[:, None])


def fit_affine_map(inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float32 (matrix, offset), on the CPU, for which `inputs @ matrix + offset` is closest to `outputs`."""
    inputs, outputs = inputs.cpu().double(), outputs.cpu().double()
    input_mean, output_mean = inputs.mean(0), outputs.mean(0)
    matrix = torch.linalg.pinv(inputs - input_mean, rtol=_FIT_RTOL) @ (outputs - output_mean)
    return matrix.float(), (output_mean - input_mean @ matrix).float()


class AdaLNUpdate(NamedTuple):
    """What one LoRA adds to the outputs of the AdaLN layers."""

    factors: Mapping[int, tuple[Tensor, Tensor]]  # by layer index: (rank, width), (out_features, rank)
    strengths: Tensor  # (2, 1): for the timestep slots of video and text, and for those of audio
    table: Tensor | None  # the input that the LoRA was trained on, if it is not the model's

    def compute_outputs(self, timesteps: Tensor, embedding: Tensor) -> dict[int, Tensor]:
        """Return (timesteps, out_features) by layer index. Timestep slots alternate between video and audio."""
        inputs = embedding if self.table is None else interpolate_table(self.table, timesteps)
        inputs = (inputs.unflatten(0, (-1, 2)) * self.strengths).flatten(0, 1)
        return {index: F.linear(F.linear(inputs.to(a.dtype), a), b) for index, (a, b) in self.factors.items()}


class AdaLNReplacement(NamedTuple):
    """Pruned AdaLN layers that take the place of the model's. See `Transformer.make_adaln_replacement`."""

    layers: Mapping[int, tuple[Tensor, Tensor]]  # by layer index: float32 (out_features, width) and bias
    table: Tensor

    def compute_outputs(self, timesteps: Tensor) -> dict[int, Tensor]:
        coordinates = interpolate_table(self.table, timesteps)
        return {index: F.linear(coordinates, weight, bias) for index, (weight, bias) in self.layers.items()}
