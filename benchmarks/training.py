"""A training step's time and peak memory on a few random blocks, extrapolated to the full model.

python -m benchmarks.training              # the released sizes on a GPU, small ones on a CPU
python -m benchmarks.training --calculate  # memory, traffic and scaling of the released model; needs no GPU
"""

import argparse
import gc
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.synthetic_weights import random_part
from h3_engine import geometry
from h3_engine.compilation.example_inputs import BlockSizes, copy_with_empty_weights, make_block_inputs
from h3_engine.model.block import Block, pad_lora_rank
from h3_engine.model.transformer import Transformer
from h3_engine.sampling.chunks import split_into_chunks
from h3_engine.sampling.kv_cache import count_cache_tokens, get_slot_tiles
from h3_engine.schema.resolution import DEFAULT_CANVAS, MINIATURE_CANVAS, parse_canvas
from h3_engine.settings import Precision
from h3_engine.utils.timers import benchmark_interleaved
from h3_engine.weights.configs import get_released_configs, get_test_configs
from h3_train.base_model import build_frozen_base
from h3_train.config import DEFAULT_RANK, OBJECTIVES, TrainingConfig, get_default_config
from h3_train.forward import build_bidirectional_layout, build_causal_layout
from h3_train.lora import init_lora
from h3_train.placement import count_parameter_bytes
from h3_train.trainer import Trainer
from h3_train.types import ClipShape, Example

NUM_TEXT_TOKENS = 128
GB = 1e9
# Assumed by --calculate.
FLOPS = 400e12
LINK_BANDWIDTHS = {"NVLink": 300 * GB, "PCIe": 20 * GB}  # bytes per second that one GPU receives
GPU_COUNTS = (1, 2, 4, 8)


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak bytes of the tensors allocated in its context. The CPU allocator keeps no such statistic."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes, self._live_bytes = 0, 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def get_storages(values: Any) -> dict[int, Any]:
            storages = (leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
            return {id(storage): storage for storage in storages}

        input_storages, result = get_storages((args, kwargs)), operator(*args, **(kwargs or {}))
        for key, storage in get_storages(result).items():
            if key not in input_storages:
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return result

    def _add_bytes(self, num_bytes: int) -> None:
        self._live_bytes += num_bytes
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _get_clip_shape(config: TrainingConfig) -> ClipShape:
    assert config.canvas is not None
    return ClipShape(config.num_frames, *config.canvas[::-1])


def make_random_example(model_config: Mapping[str, Any], shape: ClipShape, device: torch.device) -> Example:
    generator = torch.Generator().manual_seed(0)
    text, video, audio = (
        torch.randn(size, generator=generator).to(device)
        for size in (
            (NUM_TEXT_TOKENS, model_config["text_dim"]),
            (1, model_config["in_channels"], *shape.latent_shape),
            (2, model_config["audio_in_channels"], geometry.count_audio_latents(shape.num_frames)),
        )
    )
    return Example(text, shape, (video, audio))


def measure_step(model_config: Mapping[str, Any], config: TrainingConfig, device: torch.device) -> tuple[float, int]:
    """Return the seconds and peak bytes of a step on one clip. For distillation, a step that updates the student."""
    gc.collect()  # the previous measurement's blocks would count towards this peak
    shape, config = _get_clip_shape(config), replace(config, critic_steps=1)
    precision = Precision.BF16 if device.type == "cuda" else Precision.FP32
    transformer: Any = random_part("transformer", model_config, precision, device)
    example = make_random_example(model_config, shape, device)
    trainer = Trainer(build_frozen_base(transformer, device), config)
    calls = {"step": lambda: trainer.train_step([example])}
    if device.type == "cuda":  # a step takes seconds, so one is timed, after one that allocates Adam's moments
        torch.cuda.reset_peak_memory_stats()
        return benchmark_interleaved(calls, device, rounds=1, min_seconds=0)["step"], torch.cuda.max_memory_allocated()
    seconds = benchmark_interleaved(calls, device, min_seconds=0)["step"]
    with PeakMemoryTracker() as tracker:
        trainer.train_step([example])
    state_bytes = sum(leaf.nbytes for leaf in tree_leaves(trainer.state_dict()) if isinstance(leaf, torch.Tensor))
    return seconds, tracker.peak_bytes + state_bytes + count_parameter_bytes(transformer)


def iter_measured_table(
    model_config: Mapping[str, Any], configs: list[TrainingConfig], num_blocks: int, device: torch.device
) -> Iterator[str]:
    """Time, and the memory of each phase of a step, are linear in the depth, so two depths determine any other."""
    half_depth, full_depth = num_blocks // 2, model_config["num_layers"]
    extrapolates = num_blocks != full_depth
    depths = [half_depth, num_blocks] if extrapolates else [full_depth]
    columns = [f"{depth} blocks" for depth in depths] + [f"All {full_depth}, extrapolated"] * extrapolates
    yield f"| Objective | Frames | {' | '.join(columns)} |\n{'|---' * (2 + len(columns))}|"
    for config in configs:
        results: list[Any] = [measure_step({**model_config, "num_layers": depth}, config, device) for depth in depths]
        if extrapolates:
            factor = (full_depth - half_depth) / (num_blocks - half_depth)
            results.append([low + (high - low) * factor for low, high in zip(*results, strict=True)])
        cells = (f"{seconds:.2f} s, {peak_bytes / 1e6:,.0f} MB" for seconds, peak_bytes in results)
        yield f"| `{config.objective}` | {config.num_frames} | {' | '.join(cells)} |"


def measure_activation_bytes_per_token(model_config: Mapping[str, Any], seq_len: int) -> float:
    """Trace one bf16 block's recomputation and backward pass on fake tensors."""
    device, block = torch.device("cpu"), Block(model_config, Precision.BF16)
    sizes = BlockSizes.from_block(block, 3 * model_config["rope_freq_dim"])
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake_block, inputs = copy_with_empty_weights(block, device), make_block_inputs(sizes, seq_len, 2, device)
        for index in (0, 5, 6):  # hidden, lora_a, lora_b
            inputs[index].requires_grad_()
        with PeakMemoryTracker() as tracker:
            fake_block(*inputs).sum().backward()
    return tracker.peak_bytes / seq_len


def iter_calculated_table(model_config: Mapping[str, Any], configs: list[TrainingConfig]) -> Iterator[str]:
    """Calculate for one clip per GPU. For distillation, a step that updates the student."""
    depth = model_config["num_layers"]
    inner_dim = model_config["num_attention_heads"] * model_config["attention_head_dim"]
    transformer = Transformer(model_config, Precision.BF16)
    block, stack_bytes = transformer.get_block(0), count_parameter_bytes(transformer.blocks)
    outer_bytes = count_parameter_bytes(transformer) - stack_bytes
    with torch.device("meta"):
        lora_bytes = count_parameter_bytes(init_lora(model_config, DEFAULT_RANK, torch.Generator()))
    packed_lora_bytes = depth * pad_lora_rank(DEFAULT_RANK) * 2 * (sum(block.lora_a_sizes) + sum(block.lora_b_sizes))
    clip_tokens = geometry.count_clip_tokens(*_get_clip_shape(configs[0]))
    token_bytes = measure_activation_bytes_per_token(model_config, clip_tokens)
    yield f"Blocks {stack_bytes / GB:.1f} GB, other weights {outer_bytes / GB:.1f} GB, a LoRA {lora_bytes / GB:.2f} GB."
    yield f"One block's backward takes {token_bytes / 1e3:.0f} kB per token.\n"
    links = " | ".join(f"Speed-up, {name}" for name in LINK_BANDWIDTHS)
    yield f"| Objective | Tokens | Seconds | GPUs | GB on each | GB received | {links} |"
    yield "|---" * (6 + len(LINK_BANDWIDTHS)) + "|"

    def get_pass_seconds(num_queries: int, num_pairs: int, backward: bool = False) -> float:
        linear_flops, attention_flops = stack_bytes * num_queries, 4 * depth * inner_dim * num_pairs  # 1 FLOP a byte
        # A backward pass recomputes the block. Frozen linears then cost another forward, and attention another 2.5.
        return (2 * linear_flops + 3.5 * attention_flops if backward else linear_flops + attention_flops) / FLOPS

    for config in configs:
        shape, sampling = _get_clip_shape(config), config.sampling
        seq_len = build_bidirectional_layout(NUM_TEXT_TOKENS, shape).sequence.num_tokens
        causal = build_causal_layout(NUM_TEXT_TOKENS, shape, sampling)
        # (queries, query-key pairs) of the text and of each chunk, and of one pass over the clip
        groups = [
            (size, size * sum(causal.group_sizes[index] for index in visible))
            for size, visible in zip(causal.group_sizes, causal.visible_groups, strict=False)
        ]
        is_masked = config.is_causal and not config.is_distillation
        clip = (seq_len, sum(num_pairs for _, num_pairs in groups) if is_masked else seq_len**2)
        passes = [get_pass_seconds(*clip), get_pass_seconds(*clip, backward=True)]
        activation_bytes = seq_len * (depth * 2 * model_config["hidden_size"] + token_bytes)
        if config.is_distillation:
            rollout = groups[1:] if config.is_causal else [clip]
            passes += [get_pass_seconds(*clip)] * 2  # the teacher's and the critic's scores
            passes += [get_pass_seconds(*group) for group in rollout] * (sampling.steps + 1)  # one step is recomputed
            passes += [get_pass_seconds(*group, backward=True) for group in rollout]
        if config.is_distillation and config.is_causal:
            passes += [get_pass_seconds(*group) for group in groups[:-1]]  # the passes that fill the KV cache
            chunks = split_into_chunks(shape.num_frames, sampling.chunk)
            tiles = get_slot_tiles(
                chunks, shape.latent_shape[1:], NUM_TEXT_TOKENS, max(sampling.window, len(chunks) - 2)
            )
            cache_bytes = count_cache_tokens(tiles) * depth * 2 * inner_dim * 2  # freed before the critic's update
            activation_bytes = max(activation_bytes, cache_bytes + seq_len * token_bytes)
        num_loras = 1 + config.is_distillation
        optimizer_bytes = num_loras * 4 * lora_bytes  # each LoRA, its gradient and two moments
        for num_gpus in GPU_COUNTS:
            weight_bytes = outer_bytes + stack_bytes / num_gpus + (num_gpus > 1) * 2 * stack_bytes / depth
            memory_bytes = weight_bytes + optimizer_bytes + 2 * packed_lora_bytes + activation_bytes
            remote_fraction = (num_gpus - 1) / num_gpus
            gather_bytes, reduce_bytes = stack_bytes * remote_fraction, num_loras * 2 * lora_bytes * remote_fraction
            cells = [f"{memory_bytes / GB:.0f}", f"{(gather_bytes * len(passes) + reduce_bytes) / GB:.0f}"]
            for bandwidth in LINK_BANDWIDTHS.values():
                step_seconds = sum(max(s, gather_bytes / bandwidth) for s in passes) + reduce_bytes / bandwidth
                cells.append(f"{num_gpus * sum(passes) / step_seconds:.1f}")
            label = f"`{config.objective}` | {seq_len:,} | {sum(passes):.0f}" if num_gpus == 1 else "| |"
            yield f"| {label} | {num_gpus} | {' | '.join(cells)} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calculate", action="store_true", help="run nothing; calculate for 1, 2, 4 and 8 GPUs")
    parser.add_argument("--objective", choices=OBJECTIVES, action="append", help="default: all (repeat)")
    parser.add_argument("--blocks", type=int, choices=range(2, 51), default=4, metavar="N", help="to run; default 4")
    parser.add_argument("--canvas", metavar="WxH", type=lambda text: parse_canvas(text)[0], help="default: h3 train's")
    parser.add_argument("--duration", type=float, metavar="SECONDS", help="default: h3 train's")
    args = parser.parse_args(argv)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    is_full_size = args.calculate or device.type == "cuda"
    model_config = (get_released_configs() if is_full_size else get_test_configs())["transformer"]
    width, height = canvas = args.canvas or (DEFAULT_CANVAS if is_full_size else MINIATURE_CANVAS)
    defaults = map(get_default_config, args.objective or OBJECTIVES)
    configs = [replace(config, canvas=canvas, duration=args.duration or config.duration) for config in defaults]
    hardware = "calculated" if args.calculate else torch.cuda.get_device_name() if is_full_size else "CPU"
    print(f"{'Released' if is_full_size else 'Small'} sizes, {width}x{height}, rank {DEFAULT_RANK}: {hardware}\n")
    if args.calculate:
        lines = iter_calculated_table(model_config, configs)
    else:
        lines = iter_measured_table(model_config, configs, args.blocks, device)
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()
