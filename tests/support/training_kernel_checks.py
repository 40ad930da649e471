"""Compares `h3_train.kernels` with autograd on the references. Run as a module, it checks them in the interpreter."""

import torch

from h3_engine.kernels.operands import Norm, QKNorm, apply_epilogue, apply_norm
from h3_engine.kernels.reference.sdpa import split_heads
from h3_train import kernels
from tests.support.measures import compute_relative_error

NUM_TOKENS = 5


def iter_kernel_results(device, dtype, width, num_heads):
    """Yield (name, the kernel's result, the float32 reference's) for each output and gradient."""
    generator = torch.Generator().manual_seed(0)

    def sample_tensor(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def run_with_gradient(function, x, gradients):
        x = x.detach().requires_grad_()
        outputs = function(x)
        return (*outputs, *torch.autograd.grad(outputs, x, [gradient.to(x.dtype) for gradient in gradients]))

    def compare_functions(name, kernel, reference, x, gradients):
        results = run_with_gradient(kernel, x, gradients), run_with_gradient(reference, x.float(), gradients)
        return ((f"{name} {index}", *pair) for index, pair in enumerate(zip(*results, strict=True)))

    x, gradient = sample_tensor(NUM_TOKENS, width), sample_tensor(NUM_TOKENS, width)
    modulation_index = torch.arange(NUM_TOKENS, dtype=torch.int32, device=device) % 3
    norm = Norm(1e-5, sample_tensor(3, width), sample_tensor(3, width), modulation_index)
    expected = run_with_gradient(lambda x: [apply_norm(x, norm)], x.float(), [gradient])
    yield from zip(("norm", "norm gradient"), kernels.backpropagate_norm(x, norm, gradient), expected, strict=True)

    x = sample_tensor(NUM_TOKENS, 2 * width)
    yield from compare_functions(
        "swiglu", lambda x: [kernels.SwiGLU.apply(x)], lambda x: [apply_epilogue(x, True, None)], x, [gradient]
    )

    qk_norm, angles = QKNorm(sample_tensor(128), sample_tensor(128), 1e-5), sample_tensor(NUM_TOKENS, 48)
    operands = qk_norm, angles.cos(), angles.sin()
    yield from compare_functions(
        "split_heads",
        lambda qkv: kernels.SplitHeads.apply(qkv, *operands),
        lambda qkv: split_heads(qkv, *operands),
        sample_tensor(NUM_TOKENS, 3 * num_heads * 128),
        [sample_tensor(NUM_TOKENS, num_heads, 128) for _ in range(3)],
    )


def check_kernels(device, dtype, width, num_heads, tolerance):
    for name, actual, expected in iter_kernel_results(device, dtype, width, num_heads):
        assert compute_relative_error(actual.detach(), expected.detach()) < tolerance, name


if __name__ == "__main__":
    check_kernels("cpu", torch.float32, width=2100, num_heads=9, tolerance=1e-5)
