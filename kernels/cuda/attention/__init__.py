"""Paged attention on the GPU, and the KV pool that it reads."""
