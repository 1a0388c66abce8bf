"""Chooses the backend, scorer, sampler and memory budget for a model, and verifies them."""
