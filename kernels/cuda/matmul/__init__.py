"""The GPU's weight layout and matrix products."""
