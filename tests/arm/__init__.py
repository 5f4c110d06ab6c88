"""Checks of ARM and macOS from an x86 Linux host. Only `make test-arm` runs the files named `check_*.py`."""
