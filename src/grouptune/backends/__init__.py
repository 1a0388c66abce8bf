"""What depends on the device: memory, kernels and captured decode steps. `protocol.py` states the interface."""
