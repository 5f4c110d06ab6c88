"""What all backends share in holding the sequences' states."""
