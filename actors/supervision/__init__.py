"""The front end's side of the actors: it starts them, watches them, and retries what a crash interrupts."""
