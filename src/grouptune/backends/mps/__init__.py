"""Apple's GPUs: PyTorch's kernels, on a bounded number of shapes."""
