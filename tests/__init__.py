"""Importing this package tunes the process: pytest's workers, and the scripts that tests start from `tests.support`."""

import functools
import gc
import os
import ssl

gc.set_threshold(100_000)  # at the default, collections take a third of the time of importing torch and diffusers
os.environ.setdefault("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")  # the wrapper only calls the kernels
os.environ.setdefault("AOT_INDUCTOR_ENABLE_LINE_TABLES", "0")
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # gradio_client ignores `analytics_enabled=False`
# httpx parses the CA bundle for each client, even for plain HTTP, and gradio_client creates one for each request.
ssl.create_default_context = functools.cache(ssl.create_default_context)
