"""Queueing and slot choice, as plain policy."""
