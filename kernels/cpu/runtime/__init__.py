"""Compiles CPU kernels, binds them to memory, and runs them on a thread pool."""
