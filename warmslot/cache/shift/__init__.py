"""KV shifts, which carry cached keys and values to other positions."""
