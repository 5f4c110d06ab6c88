"""Checks of ARM and macOS from an x86 Linux host. `make test-arm` runs them, and a plain `pytest` does not."""
