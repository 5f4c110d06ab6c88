"""Chooses the devices for a model, sizes an engine for their memory, and builds it."""
