"""Compiles, caches and launches CUDA kernels, and runs them in a simulator where there is no GPU."""
