"""Readers of model files. They know file formats, and no model family."""
