"""Opens checkpoints, converts them into weight stores, and loads their components."""
