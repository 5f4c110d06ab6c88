"""What the scheduler, the slots and the device decide, without Ray."""
