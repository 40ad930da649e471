"""Multi-process runs under torchrun."""
