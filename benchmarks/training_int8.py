"""A `flow` step on the int8 base: its speed against diffusers with peft, its gradients, and its memory at 24 GB.

python -m benchmarks.training_int8   # the released sizes on a GPU, small ones on a CPU
"""

import argparse
import gc
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from benchmarks import baseline
from benchmarks.synthetic_weights import random_part
from benchmarks.training import GB, NUM_TEXT_TOKENS, make_random_example
from h3_engine import geometry
from h3_engine.kernels.backend import select_backend
from h3_engine.model.block import DIFFUSERS_LINEARS
from h3_engine.model.transformer import Transformer
from h3_engine.offload.manager import OffloadManager
from h3_engine.schema.resolution import DEFAULT_CANVAS, MINIATURE_CANVAS
from h3_engine.settings import Precision
from h3_engine.utils.timers import time_stage
from h3_engine.weights.configs import get_released_configs, get_test_configs
from h3_engine.weights.load import Weights
from h3_train.config import DEFAULT_RANK, get_default_config
from h3_train.forward import build_bidirectional_layout
from h3_train.lora import LoraFactors, TrainableLora, init_lora
from h3_train.placement import BasePlacement
from h3_train.trainer import Trainer
from h3_train.types import ClipShape, Example

SECTIONS = ("speed", "gradients", "memory")
_CONFIG = get_default_config("flow")
_WARMUP_BLOCKS = 2
_MEMORY_LIMIT_BYTES = 23 * 2**30  # what a 24 GB GPU has left after its CUDA context and a display


@dataclass(frozen=True)
class _Benchmark:
    model_config: dict[str, Any]
    shape: ClipShape
    device: torch.device
    num_rounds: int

    @property
    def num_blocks(self) -> int:
        return self.model_config["num_layers"]

    def create_base(self, precision: Precision, num_blocks: int) -> Any:
        config = {**self.model_config, "num_layers": num_blocks}
        return random_part("transformer", config, precision, self.device, backend=select_backend(self.device))

    def create_lora(self, num_blocks: int) -> TrainableLora:
        """Return a LoRA as after some training: a zero `up` would leave `down` without a gradient."""
        generator = torch.Generator(self.device).manual_seed(0)
        with self.device:
            lora = init_lora({**self.model_config, "num_layers": num_blocks}, DEFAULT_RANK, generator)
        for module in lora.modules():
            if isinstance(module, LoraFactors):
                module.up.detach().normal_(0, 0.01, generator=generator)
        return lora

    @contextmanager
    def open_trainer(self, weights: Weights, shape: ClipShape) -> Iterator[tuple[Trainer, Example, BasePlacement]]:
        """Place the base as `h3 train` does."""
        seq_len = geometry.count_clip_tokens(*shape) + NUM_TEXT_TOKENS
        placement = BasePlacement(weights, _CONFIG, seq_len, self.device, None)
        lora = self.create_lora(len(placement.transformer.blocks))
        trainer = Trainer(placement.transformer, _CONFIG, lora, device=self.device)
        del lora
        with placement.place_for_training(has_moments=False):
            yield trainer, make_random_example(self.model_config, shape, self.device), placement

    def measure_step(self, run_step: Callable[[], object], num_rounds: int) -> tuple[float, str]:
        """Return the median seconds, and a description that includes the peak memory."""
        seconds: dict[str, float] = {}
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        for index in range(num_rounds):
            with time_stage(seconds, self.device, str(index)):
                run_step()
        median = statistics.median(seconds.values())
        if self.device.type != "cuda":
            return median, f"{median:.2f} s"
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        return median, f"{median:.2f} s, peak {allocated / GB:.1f} GB allocated and {reserved / GB:.1f} GB reserved"

    def time_int8_step(self, num_blocks: int, num_rounds: int) -> tuple[float, str]:
        weights = Weights({"transformer": self.create_base(Precision.INT8, num_blocks)}, None)
        with self.open_trainer(weights, self.shape) as (trainer, example, placement):
            seconds, description = self.measure_step(lambda: trainer.train_step([example]), num_rounds)
        return seconds, f"{description} ({placement.policy.name})"

    def time_peft_step(self, num_blocks: int, num_rounds: int) -> tuple[float, str]:
        """Two blocks' weights are cycled, since all 66 GB leave too little room. That only shortens Adam's step."""
        config = {**self.model_config, "num_layers": _WARMUP_BLOCKS}
        transformer = baseline.create_reference_from_config("transformer", config, self.device, torch.bfloat16)
        linears = "|".join(name for names in DIFFUSERS_LINEARS.values() for name in names)
        targets = rf"transformer_blocks\.\d+\.({linears})"
        inject_adapter_in_model(
            LoraConfig(r=DEFAULT_RANK, lora_alpha=DEFAULT_RANK, target_modules=targets), transformer
        )
        baseline.repeat_blocks(transformer, num_blocks)
        transformer.enable_gradient_checkpointing()
        parameters = [parameter for parameter in transformer.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, lr=_CONFIG.learning_rate, fused=True)
        layout = build_bidirectional_layout(NUM_TEXT_TOKENS, self.shape).sequence
        indices = layout.video_indices, layout.audio_indices, layout.text_indices
        run_forward = baseline.make_forward(transformer, layout.positions, layout.modalities, *indices)

        def run_step() -> None:
            with baseline.prefer_cudnn_attention():
                output = run_forward()
                (output.sample.square().mean() + output.audio_sample.square().mean()).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return self.measure_step(run_step, num_rounds)

    def iter_speed_lines(self) -> Iterator[str]:
        seconds = []
        for label, time_step in (("int8", self.time_int8_step), ("diffusers with peft", self.time_peft_step)):
            time_step(_WARMUP_BLOCKS, 1)  # compiles the kernels
            gc.collect()
            step_seconds, description = time_step(self.num_blocks, self.num_rounds)
            seconds.append(step_seconds)
            gc.collect()
            yield f"{label}: {description}"
        yield f"Speed-up: {seconds[1] / seconds[0]:.2f}x"

    def compute_gradients(self, precision: Precision) -> list[Tensor]:
        """Return the LoRA's gradient for each block, on the shortest clip."""
        gc.collect()
        torch.cuda.empty_cache()
        weights = Weights({"transformer": self.create_base(precision, self.num_blocks)}, None)
        with self.open_trainer(weights, self.shape._replace(num_frames=geometry.OVERLAP_FRAMES)) as opened:
            trainer, example, _ = opened
            trainer.compute_gradients([example])
        return [torch.cat([weight.grad.flatten() for weight in block.parameters()]) for block in trainer.student.blocks]

    def iter_gradient_lines(self) -> Iterator[str]:
        int8, bf16 = map(self.compute_gradients, (Precision.INT8, Precision.BF16))
        total = F.cosine_similarity(torch.cat(int8), torch.cat(bf16), dim=0, eps=0)
        worst = min(F.cosine_similarity(*pair, dim=0, eps=0).item() for pair in zip(int8, bf16, strict=True))
        yield f"Gradient cosine to bf16 on {geometry.OVERLAP_FRAMES} frames: {total:.4f}; worst block {worst:.4f}"

    def create_host_weights(self) -> Weights:
        """Return an int8 base in host memory, whose blocks share one block's tensors there."""
        source = self.create_base(Precision.INT8, 1).cpu()
        transformer = Transformer(self.model_config, Precision.INT8, source.backend)
        source_tensors = source.state_dict()
        tensors = {
            name: source_tensors.get(name, source_tensors.get(_replace_block_index(name)))
            for name in transformer.state_dict()
        }
        transformer.load_state_dict(tensors, assign=True)
        components: dict[str, nn.Module] = {"transformer": transformer}
        return Weights(components, OffloadManager(components, self.device))

    def measure_offloaded_step(self, shape: ClipShape) -> str:
        weights = self.create_host_weights()
        assert weights.offload_manager is not None
        with self.open_trainer(weights, shape) as (trainer, example, placement):
            # The second step has Adam's moments throughout, and so the higher peak.
            _, description = self.measure_step(lambda: trainer.train_step([example]), max(2, self.num_rounds))
            num_offloaded = len(weights.offload_manager.offloaded_blocks.get("transformer", ()))
        weights.evict()
        return f"{description} ({placement.policy.name}, {num_offloaded} blocks offloaded)"

    def iter_memory_lines(self) -> Iterator[str]:
        if self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(min(1.0, _MEMORY_LIMIT_BYTES / torch.cuda.mem_get_info()[1]))
        for label, shape in (("an image", self.shape._replace(num_frames=1)), ("a clip", self.shape)):
            gc.collect()
            torch.cuda.empty_cache()
            yield f"Within 24 GB, {label}: {self.measure_offloaded_step(shape)}"


def _replace_block_index(name: str) -> str:
    return ".".join("0" if part.isdigit() else part for part in name.split("."))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=SECTIONS, nargs="+", default=SECTIONS, help="default: all")
    parser.add_argument("--blocks", type=int, choices=range(2, 51), metavar="N", help="on both sides; default: all")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="default 3")
    args = parser.parse_args(argv)

    is_gpu = torch.cuda.is_available()
    model_config = (get_released_configs() if is_gpu else get_test_configs())["transformer"]
    model_config = {**model_config, "num_layers": args.blocks or model_config["num_layers"]}
    width, height = DEFAULT_CANVAS if is_gpu else MINIATURE_CANVAS
    shape = ClipShape(_CONFIG.num_frames, height, width)
    benchmark = _Benchmark(model_config, shape, torch.device("cuda" if is_gpu else "cpu"), args.rounds)
    hardware = torch.cuda.get_device_name() if is_gpu else "small sizes on the CPU"
    print(
        f"{benchmark.num_blocks} blocks, {width}x{height}, {shape.num_frames} frames, rank {DEFAULT_RANK}: {hardware}"
    )
    sections = (benchmark.iter_speed_lines, benchmark.iter_gradient_lines, benchmark.iter_memory_lines)
    for name in args.only:
        for line in sections[SECTIONS.index(name)]():
            print(line, flush=True)


if __name__ == "__main__":
    main()
