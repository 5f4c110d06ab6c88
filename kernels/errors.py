"""The errors of a runner, in a module that does not import numpy."""


class DeviceLostError(RuntimeError):
    """A step failed in a way that every later one would too. Only a new process can use the device again."""
