"""The program that each rank of tests/e2e/test_train_ranks.py runs. The tests run the same cases in one process."""

import sys
from pathlib import Path

import torch

from h3_engine.distributed.env import get_rank
from h3_engine.distributed.group import open_process_group
from h3_studio.cli import main
from h3_train.config import OBJECTIVES
from h3_train.rollouts import run_bidirectional_rollout, run_causal_rollout
from h3_train.types import ClipShape
from tests.support.training import (
    compute_flow_loss,
    flatten_gradients,
    make_base,
    make_config,
    make_example,
    make_generator,
    make_random_lora,
    make_trainer,
)


def compute_step(objective, transformer):
    """The ranks' clips differ in sequence length and, except in distillation, in chunk count."""
    config = make_config(objective, batch=4, sampling={"steps": 2})
    shapes = [ClipShape(39 if config.is_distillation or n % 2 else 22, 32, 32 * (1 + n % 3)) for n in range(5)]
    examples = [make_example(index, shape, 2 + index) for index, shape in enumerate(shapes)]
    trainer = make_trainer(transformer, config)
    if config.is_distillation:
        trainer.step = config.critic_steps - 1
    losses = trainer.compute_gradients(examples[index] for index in trainer.get_batch_indices(len(examples)))
    gradients = {name: flatten_gradients(lora) for name, lora in trainer.objective.trainable_loras.items()}
    return {"losses": losses | {"held_out": trainer.objective.evaluate_held_out(examples[:1])}, "gradients": gradients}


def run_student_rollout(transformer):
    sampling = make_config("self-forcing").sampling
    run_causal_rollout(transformer, make_random_lora(1), make_example(0), sampling, make_generator(0))


def run_teacher_rollout(transformer):
    sampling = make_config(sampling={"steps": 2}).sampling
    run_bidirectional_rollout(transformer, None, make_example(0), sampling, make_generator(0))


def backpropagate_three_forwards(transformer):
    lora, total_loss = make_random_lora(1), 0
    for seed in range(3):
        total_loss += compute_flow_loss(transformer, lora, make_example(seed))
        run_teacher_rollout(transformer)
    total_loss.backward()
    return flatten_gradients(lora)


def track_unsharded_blocks():
    """Patch FSDP to record, after each unshard call, how many blocks have full weights allocated or in flight."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    groups, counts, original_unshard = set(), [], FSDPParamGroup.unshard

    def is_unsharded(group):
        outputs = [output for parameter in group.fsdp_params for output in parameter.all_gather_outputs]
        return group._all_gather_result is not None or any(output.untyped_storage().nbytes() for output in outputs)

    def count_unsharded():
        return sum(map(is_unsharded, groups))

    def unshard_and_count(group, *arguments, **options):
        original_unshard(group, *arguments, **options)
        groups.add(group)
        counts.append(count_unsharded())

    FSDPParamGroup.unshard = unshard_and_count
    return counts, count_unsharded


def run_rank(directory):
    counts, count_unsharded = track_unsharded_blocks()
    transformer = make_base()
    local_shards = [parameter.to_local() for parameter in transformer.blocks.parameters()]
    results = {"local_bytes": sum(shard.untyped_storage().nbytes() for shard in local_shards)}
    for case in (run_student_rollout, run_teacher_rollout, backpropagate_three_forwards):
        counts.clear()
        results[case.__name__] = {"result": case(transformer), "counts": list(counts), "final_count": count_unsharded()}
    counts.clear()
    results |= {objective: compute_step(objective, transformer) for objective in OBJECTIVES}
    results["max_count_in_steps"] = max(counts)
    torch.save(results, directory / f"rank-{get_rank()}.pt")
    return main(["train", f"{directory}/clips", "-o", f"{directory}/sharded", "--config", f"{directory}/run.toml"])


if __name__ == "__main__":
    with open_process_group():
        exit_code = run_rank(Path(sys.argv[1]))
    sys.exit(exit_code)
