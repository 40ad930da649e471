"""AdaLN projections folded onto a low-rank basis.

Each block's modulation is a linear map of `silu(temb)`, and `temb` depends on one scalar. For t in [0, 1] that curve
spans a few directions, so each map is stored only on those: 13 B parameters become 80 M.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from h3_engine.errors import CheckpointError
from h3_engine.model.adaln_table import get_adaln_width, is_pruned
from h3_engine.model.linear import create_meta_parameter

FOLD_RANK = 16
NUM_MODALITIES = 3  # video, text, audio
_NUM_FIT_POINTS = 1025
_MAX_RESIDUAL = 1e-4


def get_fold_rank(config: Mapping[str, Any]) -> int:
    """A pruned transformer keeps all of its coordinates: its basis is the identity."""
    return get_adaln_width(config) if is_pruned(config) else min(FOLD_RANK, config["time_embed_dim"])


class AdaLNFold(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        rank, out_features = get_fold_rank(config), NUM_MODALITIES * 6 * config["hidden_size"]
        self.basis = create_meta_parameter(rank, get_adaln_width(config), dtype=torch.float32)  # orthonormal rows
        self.projections = nn.ModuleList(
            nn.Linear(rank, out_features, device="meta") for _ in range(config["num_layers"])
        )

    def forward(self, timestep_embedding: Tensor, block_index: int) -> Tensor:
        """Map `silu(temb)` (timesteps, time_embed_dim) to the output of that block's AdaLN projection."""
        return self.projections[block_index](timestep_embedding @ self.basis.T)


def fit_basis(embed_timesteps: Callable[[Tensor], Tensor], rank: int) -> Tensor:
    """Fit a basis to the `silu(temb)` that `embed_timesteps` returns, and validate it between the fitted points."""
    embeddings = embed_timesteps(torch.linspace(0, 1, 2 * _NUM_FIT_POINTS - 1)).double()
    basis = torch.linalg.svd(embeddings[::2], full_matrices=False).Vh[:rank]
    midpoints = embeddings[1::2]
    residual = float(((midpoints - midpoints @ basis.T @ basis).norm(dim=1) / midpoints.norm(dim=1)).max())
    if not residual <= _MAX_RESIDUAL:  # also true for NaN
        raise CheckpointError(
            f"The time embedding does not fit {rank} directions (residual {residual:.1e}), so AdaLN cannot be folded."
        )
    return basis.float().contiguous()


def fold_weight(weight: Tensor, basis: Tensor) -> Tensor:
    """Project an AdaLN `weight` onto `basis` in slices, because the full weight takes a gigabyte in float32."""
    return torch.cat([rows.float() @ basis.T for rows in weight.split(8192)])
