"""The paged KV pool and its prefix cache, on the device and in RAM."""
