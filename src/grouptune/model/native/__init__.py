"""C kernels for bf16 on x86, compiled at first use. Each has a portable twin, which runs wherever it does not fit."""
