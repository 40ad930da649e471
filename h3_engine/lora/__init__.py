"""Finds, parses and validates LoRA files."""
