"""Measures a llama-server-compatible URL with the client's own clock."""
