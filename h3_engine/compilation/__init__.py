"""What a compiled package contains: the stacks of blocks, their example inputs, source digests and kernel tuning."""
