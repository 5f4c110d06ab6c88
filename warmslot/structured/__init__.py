"""Constrained output, on llguidance."""
