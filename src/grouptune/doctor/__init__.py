"""Says why a run is not learning, from its log alone. Nothing here imports torch."""
