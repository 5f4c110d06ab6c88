"""The disk tier of the prefix cache, and slot files."""
