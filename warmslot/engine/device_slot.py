"""A slot on the device: its region, its newest lease, and what it keeps of a request that has ended."""

from dataclasses import dataclass
from typing import NamedTuple

from warmslot.cache.checkpoints.keys import CheckpointKey
from warmslot.cache.disk.saves import Saves
from warmslot.cache.paged.region import Region
from warmslot.engine.messages import Lease
from warmslot.engine.sequence import ActiveSequence


class RegionStatus(NamedTuple):
    cached_tokens: int
    pages: tuple[int, ...]  # the pages that it holds; an idle slot has usually left them to the cache
    decoded_tokens: int  # the reply so far of the request running in it, or 0


@dataclass
class DeviceSlot:
    region: Region
    lease: Lease  # the newest lease that has begun or ended
    is_open: bool = False
    seq: ActiveSequence | None = None  # the sequence under that lease; it may be over
    state_key: CheckpointKey | None = None  # where its last sequence left its state, if no checkpoint stands for that
    state_tokens: int = 0  # how many tokens that state has seen, exact or not; negative if it is not known

    def status(self) -> RegionStatus:
        region, seq = self.region, self.seq
        if seq and not seq.is_over:
            return RegionStatus(seq.reached_tokens, tuple(region.pages), seq.decoded_tokens)
        return RegionStatus(max(region.length, region.cached().tokens), tuple(region.pages), 0)

    def clear(self, saves: Saves) -> None:
        """Empties the region, whose sequence must be over. Its full pages stay in the cache."""
        region, seq, slot_id = self.region, self.seq, self.lease.slot_id
        if seq and seq.state.exists:  # its last checkpoints need the page that is not full
            seq.close_state(None)
            region.release()
            saves.offer(slot_id, "finished", region, 0 if seq.pooler else seq.reached_tokens)
        elif seq:
            saves.offer(slot_id, "finished", region, region.sealed_tokens)
        region.truncate(0)
        region.rewind(0)

    def keep(self, tokens: int | None, saves: Saves, holds_pages: bool) -> None:
        """Keeps that many tokens of the sequence, which must be over. With None it keeps them all."""
        region, seq = self.region, self.seq
        if seq is None:
            return
        kept = seq.reached_tokens if tokens is None else max(0, tokens - seq.dropped_tokens)
        # A reader that stopped early may have heard of less of the prompt than the last checkpoint needs.
        kept = min(max(kept, len(seq.request.prompt) if seq.state.exists else 0), seq.reached_tokens)
        seq.close_state(kept)
        region.rewind(kept)
        if not region.is_approximate and not holds_pages:
            region.release()
        saves.offer(self.lease.slot_id, "finished", region, min(len(region.tokens), region.exact_limit))
