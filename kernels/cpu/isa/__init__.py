"""The vector instructions that the CPU kernels are written in, for each instruction set."""
