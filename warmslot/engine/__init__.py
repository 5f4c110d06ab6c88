"""The batched step loop of one device."""
