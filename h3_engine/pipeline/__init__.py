"""Runs a task on the device and yields its events."""
