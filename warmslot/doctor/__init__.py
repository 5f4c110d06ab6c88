"""`warmslot doctor`, and the quick form of it that a server runs before it first uses a GPU."""
