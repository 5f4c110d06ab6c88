"""Drafting with a smaller model or an MTP head. See docs/drafters.md."""
