"""llama-server's flags and environment variables."""
