"""Plain PyTorch on any device: the oracle for the other backends, and what they fall back on."""
