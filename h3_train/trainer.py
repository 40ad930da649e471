"""One optimizer step of any objective. All randomness derives from the seed and the step number."""

import copy
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from h3_engine.distributed.env import get_rank, get_world_size
from h3_engine.distributed.group import all_gather_object
from h3_engine.model.transformer import LoraState, Transformer
from h3_engine.weights.random_init import create_generator
from h3_train.config import DEFAULT_RANK, TrainingConfig
from h3_train.distillation import DistillationObjective
from h3_train.lora import TrainableLora, init_lora
from h3_train.losses import DenoisingObjective
from h3_train.sharding import all_reduce_tensors
from h3_train.types import Example

_MAX_GRAD_NORM = 1.0  # per LoRA


class Trainer:
    def __init__(
        self,
        transformer: Transformer,
        config: TrainingConfig,
        initial_lora: TrainableLora | None = None,
        teacher: TrainableLora | None = None,
        device: torch.device | None = None,  # the default is that of `transformer`, which must not be offloaded
    ) -> None:
        self.transformer, self.config = transformer, config
        self.device = device = device or transformer.proj_in.weight.device
        self.step = 0  # the number of completed steps
        student = copy.deepcopy(initial_lora or teacher) or init_lora(
            transformer.config, config.rank or DEFAULT_RANK, create_generator(config.seed, "student")
        )
        self.student = student.to(device)
        self.objective: DenoisingObjective | DistillationObjective
        if config.is_distillation:
            self.objective = DistillationObjective(transformer, self.student, teacher and teacher.to(device), config)
        else:
            self.objective = DenoisingObjective(transformer, self.student, config)
        # In distillation the student's and the critic's targets depend on each other, and momentum would overshoot.
        betas = (0.0 if config.is_distillation else 0.9, 0.99)
        self.optimizers = {
            name: torch.optim.AdamW(lora.parameters(), betas=betas, weight_decay=0.0, fused=True)
            for name, lora in self.objective.trainable_loras.items()
        }

    def set_adapter_state(self, adapter_state: LoraState) -> None:
        if isinstance(self.objective, DenoisingObjective):
            self.objective.adapter_state = adapter_state

    def get_batch_indices(self, num_examples: int) -> list[int]:
        """Return the indices of this rank's examples for the next step. Each epoch is shuffled independently."""

        def get_example_index(batch_position: int) -> int:
            epoch, offset = divmod(self.step * self.config.batch + batch_position, num_examples)
            generator = create_generator(self.config.seed, f"epoch {epoch}")
            return int(torch.randperm(num_examples, generator=generator)[offset])

        return list(map(get_example_index, self._get_local_batch_positions()))

    def _get_local_batch_positions(self) -> range:
        return range(get_rank(), self.config.batch, get_world_size())

    def compute_gradients(self, examples: Iterable[Example]) -> dict[str, float]:
        """Set the LoRAs' gradients for the next step, averaged over the global batch, and return the mean losses."""
        step = self.step + 1
        loras = self.objective.trainable_loras.values()
        local_losses = []
        for lora in loras:
            lora.zero_grad()
        for position, example in zip(self._get_local_batch_positions(), examples, strict=True):
            # This string is a seed: rewording it changes the noise of every resumed run.
            generator = create_generator(self.config.seed, f"step {step} place {position}")
            local_losses.append(self.objective.accumulate_gradients(example, step, generator))
        gradients = [weight.grad for lora in loras for weight in lora.parameters() if weight.grad is not None]
        all_reduce_tensors(gradients)
        torch._foreach_div_(gradients, self.config.batch)
        return average_losses([losses for rank_losses in all_gather_object(local_losses) for losses in rank_losses])

    def train_step(self, examples: Iterable[Example]) -> dict[str, float]:
        """Run one step on this rank's `examples`. A non-finite loss or gradient raises before any weight changes."""
        config = self.config
        losses = self.compute_gradients(examples)
        loras = self.objective.trainable_loras.values()
        norms = [torch.nn.utils.clip_grad_norm_(lora.parameters(), _MAX_GRAD_NORM).item() for lora in loras]
        if not all(map(math.isfinite, [*losses.values(), *norms])):
            raise FloatingPointError("loss or its gradient")
        self.step += 1
        learning_rates = {"student": config.learning_rate, "critic": config.critic_learning_rate}
        for name, optimizer in self.optimizers.items():
            optimizer.param_groups[0]["lr"] = learning_rates[name] * min(1, self.step / max(1, config.warmup))
            optimizer.step()  # skips a LoRA that has no gradient
            optimizer.zero_grad()
        return losses

    def state_dict(self) -> dict[str, Any]:
        loras = {name: lora.state_dict() for name, lora in self.objective.trainable_loras.items()}
        optimizers = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return {"step": self.step, "loras": loras, "optimizers": optimizers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step = state["step"]
        for name, lora in self.objective.trainable_loras.items():
            lora.load_state_dict(state["loras"][name])
            self.optimizers[name].load_state_dict(state["optimizers"][name])


def average_losses(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each loss over the records that contain it."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: statistics.fmean(record[name] for record in records if name in record) for name in names}
