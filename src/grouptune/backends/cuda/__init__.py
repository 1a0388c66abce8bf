"""FlexAttention and CUDA graphs."""
