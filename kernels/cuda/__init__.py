"""The CUDA backend. docs/internals/cuda-kernels.md has its layouts and the order of its sums."""
