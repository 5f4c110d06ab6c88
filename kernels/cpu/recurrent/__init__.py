"""Recurrent layers and the sequences' states on the CPU."""
