"""What the user sees of a run. Nothing here imports torch."""
