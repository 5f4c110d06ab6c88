"""Ray shells around the core, and the code that starts them."""
