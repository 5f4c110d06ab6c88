"""The CPU's weight layout and matrix products."""
