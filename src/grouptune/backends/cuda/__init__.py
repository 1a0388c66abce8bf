"""NVIDIA GPUs: Triton kernels, and a decode step that is traced, fused and captured as a CUDA graph."""
