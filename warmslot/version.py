"""Not from the package's metadata, which a Ray job's uploaded folder lacks."""

VERSION = "0.1.0"
