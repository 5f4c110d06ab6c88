"""Who holds which KV page."""
