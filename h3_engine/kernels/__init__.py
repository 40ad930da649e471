"""Quantized linear and attention operators: Triton kernels, their PyTorch reference, and the choice between them."""

import os

# The kernels are tuned with fused multiply-adds, which Triton emits by default only up to 3.9. Unlike a launch option,
# the variable also applies when AOTInductor compiles them.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
