"""Trains the miniature on synthetic scenes of bouncing shapes, and scores it through the Python API."""
