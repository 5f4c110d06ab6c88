"""Drafting with a smaller model or an MTP head. See docs/speculation.md."""
