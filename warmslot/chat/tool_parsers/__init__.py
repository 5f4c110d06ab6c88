"""Reads a reply's reasoning and tool calls, and writes grammars for them, in the markup of the model's template."""
