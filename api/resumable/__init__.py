"""Streams that outlive their connection, so that a client can attach to them again."""
