"""Score sampled answers."""
