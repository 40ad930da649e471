"""The cost model: GPU seconds from a workload, its calibration, and smaller requests that fit a quota."""
