"""Errors of a runner, for those who cannot afford to import numpy."""


class DeviceLostError(RuntimeError):
    """A step failed in a way that every later one would too. Only a new process can use the device again."""
