"""Find out from a training log why a run is not learning. Nothing here imports torch."""
