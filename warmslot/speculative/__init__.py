"""Drafters for speculative decoding: a smaller model, an MTP head, and n-grams. See docs/guide/speculation.md."""
