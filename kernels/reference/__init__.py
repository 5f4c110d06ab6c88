"""The reference implementation of every kernel in plain torch. It is slow, and the backends are tested against it."""
