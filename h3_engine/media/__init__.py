"""Decoding of input files, and encoding of the mp4."""
