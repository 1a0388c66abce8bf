"""Holds all that depends on the device: memory, kernels and captured decode steps. Start at `backend.py`."""
