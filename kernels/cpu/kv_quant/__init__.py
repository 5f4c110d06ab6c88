"""Quantised KV on the CPU."""
