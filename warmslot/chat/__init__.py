"""Renders a conversation as a prompt, and parses a reply back into a turn. Nothing here knows an API dialect."""
