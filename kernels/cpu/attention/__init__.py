"""Paged attention on the CPU, and the KV pool that it reads."""
