"""Converts released weights into a store, one block at a time."""
