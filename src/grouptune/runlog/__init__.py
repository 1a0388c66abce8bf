"""What a run writes about itself. Nothing here imports torch."""
