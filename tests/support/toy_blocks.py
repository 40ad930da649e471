"""Small blocks for the tests of `h3_aoti`. Build subprocesses import this module, so its imports stay light."""

import torch
from torch import nn

from h3_aoti import Stack

HIDDEN_SIZE = 16
ARCHIVE = "submodules/transformer_blocks/package.pt2"


@torch.library.custom_op("h3_tests::squash", mutates_args=())
def apply_tanh(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


apply_tanh.register_fake(torch.empty_like)


class ToyBlock(nn.Module):
    """Has every kind of tensor that a block can hold, and calls an operator registered in Python."""

    def __init__(self, inner_size=24):
        super().__init__()
        self.up = nn.Linear(HIDDEN_SIZE, inner_size)
        self.register_buffer("down", torch.randint(-127, 128, (inner_size, HIDDEN_SIZE), dtype=torch.int8))
        self.register_buffer("gain", torch.rand(()) + 0.5, persistent=False)  # small enough for Inductor to inline
        self.unregistered = torch.randn(HIDDEN_SIZE)
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, x, modulation, index):
        hidden = nn.functional.silu(self.up(x * modulation[index]))
        return x + apply_tanh(hidden @ (self.down.to(x.dtype) / 512)) * self.gain + self.unregistered * x


class DivergentBlock(ToyBlock):
    """Exports as a `ToyBlock`, but gives a 5% larger output in eager mode."""

    def forward(self, x, modulation, index):
        return super().forward(x, modulation, index) * (1.0 if torch.compiler.is_compiling() else 1.05)


def make_toy_inputs(length=9, variant=1, device="cpu"):
    """Return inputs with `variant + 1` timesteps."""
    generator = torch.Generator().manual_seed(length + variant)
    x, modulation = (torch.randn(size, HIDDEN_SIZE, generator=generator).to(device) for size in (length, variant + 1))
    return x, modulation, torch.randint(variant + 1, (length,), generator=generator).to(device)


def make_toy_stack(seed=0, inner_size=24, **overrides):
    torch.manual_seed(seed)
    fields = {
        "name": "transformer_blocks",
        "blocks": [ToyBlock(inner_size) for _ in range(3)],
        "signature": "toy",
        "inputs": make_toy_inputs,
        "dims": ({0: "rows"}, {0: "timesteps"}, {0: "rows"}),
        "ranges": {"rows": (2, 4096), "timesteps": (1, 8)},
        "export_length": 40,
        "check_lengths": (2, 333, 4096),
        "tolerance": 1e-4,
    }
    return Stack(**fields | overrides)


def make_quantized_stack(seed=0):
    """Return a second stack, with a static length and a weight that is a torchao tensor subclass."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    static = {"ranges": {"rows": (64, 64), "timesteps": (1, 8)}, "export_length": 64, "check_lengths": (64,)}
    stack = make_toy_stack(seed, name="decoder_blocks", **static)
    for block in stack.blocks:
        quantize_(block, Int8WeightOnlyConfig())
    return stack


def assert_matches_uncompiled(block, arguments):
    torch.testing.assert_close(block(*arguments), type(block).forward(block, *arguments), rtol=1e-4, atol=1e-4)
