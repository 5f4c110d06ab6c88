"""Advances a sequence without computing it, from cached pages, checkpoints or shifted KV."""
