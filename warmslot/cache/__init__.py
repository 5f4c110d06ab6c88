"""The KV cache: its pages, checkpoints and shifts, on the device, in RAM and on the disk."""
