"""`warmslot doctor`, and the preflight check that a server runs before it first uses a GPU."""
