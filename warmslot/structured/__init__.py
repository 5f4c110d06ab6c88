"""Structured output with llguidance: grammars, JSON schemas and the reasoning budget."""
