"""Requests, events and their validation. Imports no torch."""
