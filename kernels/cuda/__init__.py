"""The CUDA backend. docs/cuda-kernels.md has its layouts and the order of its sums."""
