"""Runs a model on Apple's GPUs with PyTorch's kernels, on a bounded number of shapes."""
