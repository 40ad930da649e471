"""The contract between planning, on the CPU, and the pipeline, on the GPU: plans, tasks, conditions, workloads."""
