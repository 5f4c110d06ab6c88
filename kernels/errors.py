"""The errors of a runner, in a module that does not import numpy."""

RANK_DIED = "the process of a rank has died"


class DeviceLostError(RuntimeError):
    """A step failed in a way that every later one would too. Only a new process can use the device again."""
