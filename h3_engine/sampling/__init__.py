"""Denoising loops for clips and streams: tensors in, tensors out. Shared with h3_train."""
