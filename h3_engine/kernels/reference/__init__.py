"""PyTorch reference implementations: the oracle for the Triton kernels, and what runs where those cannot."""
