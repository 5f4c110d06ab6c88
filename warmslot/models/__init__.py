"""Finds and reads models, and turns them into the kernels' operations."""
