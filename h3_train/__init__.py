"""LoRA training and distillation on the inference transformer."""
