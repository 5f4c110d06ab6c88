"""Quantised KV on the GPU."""
