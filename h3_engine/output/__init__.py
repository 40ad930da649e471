"""Turns the events of a run into mp4 files and reports."""
