"""Mixtures of experts on the GPU."""
