"""The networks of a checkpoint, built on fused and optionally quantized linear layers."""
