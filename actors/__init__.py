"""The scheduler, slot and device actors, which are thin Ray shells around the core."""
