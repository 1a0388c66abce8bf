"""Choose the backend, scorer, sampler and memory budget for a model, and verify them."""
