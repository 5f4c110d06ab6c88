"""An H100 played by the host: the kernels are compiled for real, and their PTX is interpreted.

numba's simulator runs a kernel's Python, with stand-ins for its inline PTX. This checks what that cannot: numba's
typing, the inline PTX, the passing of parameters, and the host's path through the driver, graphs and events. It finds
no races, and its tensor cores round as float32 does. With EMULATED_GPU=T4, it plays that card.
"""
