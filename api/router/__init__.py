"""Keeps the models of a server loaded, asleep or unloaded, and finds the one that a request names."""
