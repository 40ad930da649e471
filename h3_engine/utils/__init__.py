"""Helpers with no knowledge of the model: paths, atomic writes, the Hub client and timers."""
