"""Losses, objectives, the one training loop and its checkpoints."""
