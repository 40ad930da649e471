"""Requests, weights, the model and the sampling loop."""

from h3_engine.utils.library_warnings import filter_library_warnings

filter_library_warnings()
