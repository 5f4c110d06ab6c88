"""Numba SIMD kernels."""
