"""The training step: its loss, its update and their state."""
