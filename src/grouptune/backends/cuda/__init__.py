"""Runs a model on a GPU, with Triton kernels and a decode step that is traced, fused and captured as a CUDA graph."""
