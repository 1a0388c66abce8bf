"""The workers of a run, and sharding applied from outside the model."""
