"""Runs a model in plain PyTorch on any device. The other backends are checked against it, and fall back on it."""
