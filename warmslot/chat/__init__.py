"""Conversations: from turns to a prompt, and from a reply's text back to a turn. It knows no API dialect."""
