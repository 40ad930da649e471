"""Encoding and decoding with the video and audio VAEs: tensors in, tensors out."""
