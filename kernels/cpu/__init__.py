"""The CPU backend: SIMD kernels in numba. See docs/internals/cpu-kernels.md."""
