"""The Space's entry point, equivalent to `h3 serve` with the default host and port."""

import spaces  # noqa: F401 (ZeroGPU requires this import before torch)

from h3_studio.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["serve"]))
