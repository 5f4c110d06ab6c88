"""The right to command one KV region."""

from typing import NamedTuple


class Lease(NamedTuple):
    """Of two leases on one slot, the greater is the newer."""

    slot_id: int
    incarnation: int  # how many actors the slot has had before this one
    counter: int  # one for each request and slot action


class StaleLeaseError(Exception):
    """The lease has ended, or a newer one has been seen. The command changed nothing."""
