"""Runs a model on the processor with C kernels for AVX2, AVX-512, AVX512-BF16 and NEON, in fp32 and bf16."""
