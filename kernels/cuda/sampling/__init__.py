"""The sampler chain on the GPU."""
