"""Plain torch references of the kernels: slow, obvious, and the standard that the others are tested against."""
