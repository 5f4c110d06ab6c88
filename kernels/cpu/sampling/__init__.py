"""The sampler chain on the CPU."""
