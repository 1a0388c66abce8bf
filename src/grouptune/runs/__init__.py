"""A run on disk: its folder, its saved recipe, its checkpoints, and the migrations of older formats."""
