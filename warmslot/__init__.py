"""Warmslot, an LLM inference server."""
