"""Finding, reading and describing models."""
