"""The training loop: Muon for the blocks' matrices, AdamW for the rest. An interrupted run resumes from its last save.

At these sizes a GPU step is bound by Python overhead, so the complete step is captured as one CUDA graph.
"""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from h3_engine.errors import GenerationError
from h3_engine.sampling.cuda_graphs import CudaGraphCache
from h3_engine.utils.atomic_files import write_atomically
from h3_engine.weights.random_init import create_generator

_BLOCK_MATRIX_PATTERN = re.compile(r"transformer_blocks\.\d+\.(attn\.to_|ff\.).*weight")
_WARMUP_STEPS = 100
_SAVE_INTERVAL_STEPS = {"cuda": 1000, "cpu": 50}
_MUON_MOMENTUM, _MUON_WEIGHT_DECAY = 0.9, 0.02
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # five iterations bring all singular values near 1


class Muon(nn.Module):
    """A batched `torch.optim.Muon`, which updates one matrix at a time and has a fixed learning rate in a graph."""

    def __init__(self, matrices: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.matrices_by_shape: dict[str, list[Tensor]] = defaultdict(list)
        for matrix in matrices:
            self.matrices_by_shape[str(tuple(matrix.shape))].append(matrix)
        for shape, group in self.matrices_by_shape.items():
            self.register_buffer(shape, torch.stack(group).detach().zero_())  # the momentum

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> None:
        for shape, group in self.matrices_by_shape.items():
            gradients = torch.stack([matrix.grad for matrix in group])  # type: ignore[misc]
            nesterov = gradients.lerp(self.get_buffer(shape).lerp_(gradients, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM)
            gain = 0.2 * max(nesterov.shape[1:]) ** 0.5  # matches the RMS of an AdamW update
            update = learning_rate * (
                gain * _orthogonalize_matrices(nesterov) + _MUON_WEIGHT_DECAY * torch.stack(group)
            )
            torch._foreach_sub_(group, update.unbind())


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def autocast_bfloat16(device: torch.device) -> torch.autocast:
    """Autocast on CUDA only, as many CPUs are several times slower in bfloat16. A graph must not cache weight casts."""
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False)


def _wrap_in_cuda_graph(run_step: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Run on a side stream: autograd reuses the first call's stream, and a capture cannot wait on the default one."""
    graphs, stream = CudaGraphCache(), torch.cuda.Stream()

    def replay_step(learning_rate: Tensor) -> Tensor:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            losses = graphs.run(run_step, learning_rate)
        torch.cuda.current_stream().wait_stream(stream)
        return losses

    return replay_step


def fit_model(
    model: nn.Module,
    compute_losses: Callable[[], Mapping[str, Tensor]],
    num_steps: int,
    peak_learning_rate: float,
    state_path: Path,
) -> None:
    """Minimize the sum of `compute_losses()`, with a learning rate that warms up and decays linearly to zero.

    `compute_losses` samples its batch from the device's generator. It must use fixed shapes and never synchronize.
    """
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    device, stage = next(model.parameters()).device, state_path.stem
    muon = Muon([trainable.pop(name) for name in list(trainable) if _BLOCK_MATRIX_PATTERN.search(name)])
    adam = torch.optim.AdamW(trainable.values(), betas=(0.9, 0.98), weight_decay=0, fused=True, capturable=True)
    stateful: list[nn.Module | torch.optim.Optimizer] = [model, muon, adam]
    resume_step = 0
    loss_names = list[str]()
    if state_path.exists():
        resume_step, *state_dicts = torch.load(state_path, map_location="cpu")
        for component, state_dict in zip(stateful, state_dicts, strict=True):
            component.load_state_dict(state_dict)

    def run_eager_step(learning_rate: Tensor) -> Tensor:
        model.zero_grad()
        loss_names[:], losses = zip(*compute_losses().items(), strict=True)
        torch.stack(losses).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.param_groups[0]["lr"] = learning_rate
        adam.step()
        muon.step(learning_rate)
        return torch.stack(losses).detach()

    run_step = _wrap_in_cuda_graph(run_eager_step) if device.type == "cuda" else run_eager_step
    steps, start_time = torch.arange(num_steps, device=device), time.perf_counter()
    schedule = peak_learning_rate * (1 - steps / num_steps) * ((steps + 1) / _WARMUP_STEPS).clamp_max(1)
    for start in range(resume_step, num_steps, _SAVE_INTERVAL_STEPS[device.type]):
        end = min(start + _SAVE_INTERVAL_STEPS[device.type], num_steps)
        torch.manual_seed(create_generator(start, stage).initial_seed())
        mean_losses = torch.stack([run_step(learning_rate).clone() for learning_rate in schedule[start:end]]).mean(0)
        if not mean_losses.isfinite().all():
            raise GenerationError(f"The {stage} stage's loss is not finite by step {end}.")
        with write_atomically(state_path) as temp_path:
            torch.save([end, *(component.state_dict() for component in stateful)], temp_path)
        summary = ", ".join(f"{name} {loss:.4f}" for name, loss in zip(loss_names, mean_losses.tolist(), strict=True))
        seconds = time.perf_counter() - start_time
        logging.getLogger(__name__).info("%s %d/%d: %s (%.0f s)", stage, end, num_steps, summary, seconds)
