"""Names that a device looks for among its threads, in a module that does not import numpy."""

LOADING_THREADS = "warmslot-load"
"""The start of the names of threads that read weights. While they work, a device does not count as frozen."""
