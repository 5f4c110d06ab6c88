"""One module for each API dialect: its request body, and its `Reply`."""
