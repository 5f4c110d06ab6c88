"""Reads a folder in Hugging Face's layout."""
