"""A run: its settings, its folder, its checkpoints, and using it once it is trained."""
