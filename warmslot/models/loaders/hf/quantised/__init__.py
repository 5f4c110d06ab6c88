"""Reads quantised safetensors: compressed-tensors, AWQ, GPTQ, FP8 and ModelOpt."""
