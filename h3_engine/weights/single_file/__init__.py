"""ComfyUI's single-file checkpoints: finding them, their tensor names, and their quantized formats."""
