"""Drafting with a smaller model or an MTP head. See docs/guide/speculation.md."""
