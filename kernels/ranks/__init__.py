"""What lets several processes compute one step together, with the bits of one."""
