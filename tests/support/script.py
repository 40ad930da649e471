"""Starts a test's subprocess as quickly as `h3` starts: `python -m tests.support.script MODULE [ARGUMENT...]`."""

import atexit
import gc
import runpy
import sys

from h3_engine.utils.library_imports import configure_minimal_imports

SCRIPT_LAUNCHER = ("-m", "tests.support.script")


def import_libraries():
    with configure_minimal_imports():
        import h3_core  # noqa: F401
    atexit.unregister(gc.unfreeze)  # saves seconds at exit, for Triton's report of leaked objects on stderr


if __name__ == "__main__":
    import_libraries()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
