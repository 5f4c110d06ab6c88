"""Decides how many tokens each step drafts for speculative decoding."""
