"""Copies of the state that cannot be rewound, on the device and in RAM. docs/internals/checkpoints.md has the rules."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from warmslot.cache.checkpoints.keys import CheckpointKey, worths
from warmslot.cache.hashes import FULL_PAGE, TOKEN_BYTES
from warmslot.cache.messages import IndexedCheckpoint, Tier
from warmslot.cache.paged.prefix_tree import PageNode
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.kernels.interface import KvBlob, ModelRunner
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS

MAX_MOVED_BYTES = 32 << 20
"""Once a step has carried this much between the device and RAM, the next state waits for the next step."""

DOUBLINGS_PER_TURNOVER = 8
PROMPT_END_SHARE = 0.75


class CheckpointSettings(NamedTuple):
    kv: KvShape = KvShape()
    per_sequence: int = 0  # 0: none are taken
    step_tokens: int = 0  # not above 0: none at intervals
    ram_bytes: int = 0


@dataclass(eq=False, slots=True)
class Checkpoint:
    """A copy of a state. When the device needs its room, a lasting one goes to RAM and a temporary one is dropped."""

    key: CheckpointKey
    state: int | None = None  # its number among the runner's states, while it is on the device
    blob: bytes | None = None  # its copy in RAM
    is_lasting: bool = False
    is_branch: bool = False
    ends_prompt: bool = False
    is_stored: bool = False  # the disk tier has it
    holders: int = 0  # sequences that keep it on the device
    pins: int = 0  # sequences and saves for which it may outlast its pages
    worth: float = 1.0
    used_at: int = 0

    @property
    def position(self) -> int:
        return self.key.position


class Reach(NamedTuple):
    """How much of a prompt the cache has."""

    tokens: int  # the tokens whose KV is there
    checkpoint: Checkpoint | None  # the last checkpoint among them

    @property
    def position(self) -> int:
        return self.checkpoint.position if self.checkpoint else 0


class Checkpoints:
    """Holds all checkpoints. The runner's calls take effect in order, so a state can be reused while a step has it."""

    def __init__(
        self, cache: PageCache, settings: CheckpointSettings, states: range, regions: Callable[[], list[Region]]
    ) -> None:
        """`states` are the numbers of the copies. Those below them are the slots' own."""
        self.copies_per_slot = len(states) // states.start
        self.settings = settings
        self._given_ram_bytes, self.ram_bytes = settings.ram_bytes, 0
        self.clock = 0  # counts the checkpoints that have become lasting
        self._cache = cache
        self._regions = regions
        self._free = list(states)
        self._by_parent: dict[bytes, dict[bytes, Checkpoint]] = {}  # then by the tokens after that parent
        self._on_device: dict[Checkpoint, None] = {}  # least recently used first
        self._in_ram: dict[Checkpoint, None] = {}
        self._doubtful: dict[Checkpoint, None] = {}  # the checkpoints whose last page may not be in the tree
        self._needs_sweep = False
        self._moved_bytes = 0
        cache.after_removal = self._doubt

    def __iter__(self) -> Iterator[Checkpoint]:
        return (checkpoint for siblings in self._by_parent.values() for checkpoint in siblings.values())

    @property
    def runner(self) -> ModelRunner:
        return self._cache.runner

    @property
    def can_move(self) -> bool:
        return self._moved_bytes < MAX_MOVED_BYTES

    @property
    def can_take_state(self) -> bool:
        return bool(self._free) or self.can_move

    def start_step(self) -> None:
        self._moved_bytes = 0
        self.sweep()

    def at(self, key: CheckpointKey) -> Checkpoint | None:
        return self._by_parent.get(key.parent, {}).get(key.tokens)

    def along(self, parents: Iterable[bytes], packed: bytes) -> list[Checkpoint]:
        """Returns a sequence's checkpoints in order."""
        siblings = (self._by_parent[parent] for parent in parents if parent in self._by_parent)
        found = (each for group in siblings for each in group.values() if each.key.is_on(packed))
        return sorted(found, key=attrgetter("position"))

    def reach(self, namespace: bytes, packed: bytes) -> Reach:
        nodes, tokens = self._cache.tree.match(namespace, packed)
        pages = tokens // PAGE_TOKENS
        parents = [namespace, *(node.key.hash for node in nodes[:pages])]
        rest = packed[pages * FULL_PAGE : (pages + 1) * FULL_PAGE]
        tokens = max(tokens, pages * PAGE_TOKENS + self._in_private_page(parents[-1], rest))
        return Reach(tokens, next(reversed(self.along(parents, packed[: tokens * TOKEN_BYTES])), None))

    def take_state(self) -> int | None:
        """Returns a free state, evicting a checkpoint if need be, or None if sequences hold them all."""
        if not self._free:
            unheld = [checkpoint for checkpoint in self._on_device if not checkpoint.holders]
            if not unheld:
                return None
            self._evict(min(unheld, key=lambda each: (each.is_lasting, each.blob is None)))
        return heapq.heappop(self._free)

    def empty_device(self, room_bytes: int) -> None:
        """Moves the lasting checkpoints to RAM, as `PageCache.empty_pool` moves pages. No sequence may hold one."""
        limit = self._given_ram_bytes
        device_bytes = sum(self.settings.kv.state_blob_bytes(each.position) for each in self._on_device)
        raised_limit = min(self.ram_bytes + room_bytes, limit + device_bytes)
        self.settings = self.settings._replace(ram_bytes=max(limit, raised_limit))
        while self._on_device:
            self._evict(next(iter(self._on_device)))
        self.settings = self.settings._replace(ram_bytes=max(limit, self.ram_bytes))

    def give_back(self, state: int) -> None:
        heapq.heappush(self._free, state)

    def add(self, key: CheckpointKey, state: int) -> Checkpoint:
        """Takes the state over. A new checkpoint is temporary."""
        checkpoint = self.at(key) or Checkpoint(key)
        self._by_parent.setdefault(key.parent, {})[key.tokens] = checkpoint
        self._doubtful[checkpoint] = None
        if checkpoint.state is None:
            self._set_tier(checkpoint, state, checkpoint.blob)
        else:
            self.give_back(state)
        return checkpoint

    def load(self, key: CheckpointKey, blob: KvBlob) -> Checkpoint | None:
        """Adds a lasting checkpoint from a blob. Returns None if no state is free."""
        if (checkpoint := self.at(key)) is None:
            if (state := self.take_state()) is None:
                return None
            self.runner.write_state(state, key.position, blob)
            checkpoint = self.add(key, state)
        self.make_lasting(checkpoint)
        return checkpoint

    def make_lasting(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.is_lasting:
            self.clock += 1
            checkpoint.is_lasting, checkpoint.worth, checkpoint.used_at = True, checkpoint.position, self.clock
            self._set_tier(checkpoint, checkpoint.state, checkpoint.blob)

    def thin(self, sequence: Sequence[Checkpoint]) -> None:
        """Values the checkpoints of a sequence anew, and drops those beyond its limit."""
        kept = [checkpoint for checkpoint in sequence if checkpoint.is_lasting]
        while True:
            values = worths([each.position for each in kept], [each.is_branch for each in kept])
            # Regenerating starts here, however many its reply has left behind it.
            for index in [index for index, each in enumerate(kept) if each.ends_prompt][-1:]:
                values[index] = max(values[index], kept[index].position * PROMPT_END_SHARE)
            for checkpoint, worth in zip(kept, values, strict=True):
                checkpoint.worth, checkpoint.used_at = worth, self.clock
            if len(kept) <= self.settings.per_sequence:
                return
            self._drop(kept.pop(values.index(min(values))))

    def release_hold(self, checkpoint: Checkpoint, stays: bool = False) -> None:
        """Unless it `stays`, a temporary checkpoint is dropped with its last holder."""
        checkpoint.holders -= 1
        if not stays and not checkpoint.is_lasting:
            self._drop(checkpoint)

    def restore(self, checkpoint: Checkpoint, state: int) -> None:
        checkpoint.used_at = self.clock
        if checkpoint.state is not None:
            self.runner.copy_state(checkpoint.state, state, checkpoint.position)
            self._on_device[checkpoint] = self._on_device.pop(checkpoint)
        elif checkpoint.blob is not None:
            self.runner.write_state(state, checkpoint.position, checkpoint.blob)
            self._moved_bytes += len(checkpoint.blob)

    def blob(self, checkpoint: Checkpoint) -> bytes | None:
        """Returns None if it is gone. A blob read from the device is kept in RAM too, where it would go next."""
        if checkpoint.blob is None and checkpoint.state is not None:
            blob = self.runner.read_state(checkpoint.state, checkpoint.position)
            if checkpoint.is_lasting and self._make_room(checkpoint):
                self._set_tier(checkpoint, checkpoint.state, blob)
            return blob
        return checkpoint.blob

    def announce_everything(self) -> None:
        for checkpoint in self:
            if checkpoint.is_lasting:
                self._announce(checkpoint, "ram" if checkpoint.state is None else "device")

    def note_change(self) -> None:
        """Asks for a sweep, as a region has given up private pages or a checkpoint has lost a pin."""
        self._needs_sweep = True

    def sweep(self) -> None:
        """Drops the checkpoints whose pages are gone. That cannot be done at once, as a page may be changing hands."""
        if not self._needs_sweep:
            return
        self._needs_sweep = False
        tree = self._cache.tree
        for checkpoint in [each for each in self._doubtful if not each.holders and not each.pins]:
            parent, tokens = checkpoint.key.parent, checkpoint.key.tokens
            count = len(tokens) // TOKEN_BYTES
            if tree.closest(parent, tokens)[1] == count if count else tree.get(parent):
                del self._doubtful[checkpoint]
            elif not count or self._in_private_page(parent, tokens) < count:
                self._drop(checkpoint)

    def _in_private_page(self, parent: bytes, tokens: bytes) -> int:
        return max(region.unsealed_match(parent, tokens) for region in self._regions())

    def _doubt(self, node: PageNode) -> None:
        for parent in (node.key.parent, node.key.hash):
            if siblings := self._by_parent.get(parent):
                self._doubtful.update(dict.fromkeys(siblings.values()))
                self._needs_sweep = True

    def _evict(self, checkpoint: Checkpoint) -> None:
        """Takes a checkpoint off the device."""
        blob = checkpoint.blob
        if blob is None and checkpoint.is_lasting and self._make_room(checkpoint):
            assert checkpoint.state is not None
            blob = self.runner.read_state(checkpoint.state, checkpoint.position)
            self._moved_bytes += len(blob)
        self._set_tier(checkpoint, None, blob)

    def _make_room(self, newcomer: Checkpoint) -> bool:
        """Makes room in RAM at the cost of checkpoints worth less. A turnover of the tier divides a worth by 256."""
        room_bytes = self.settings.ram_bytes - self.settings.kv.state_blob_bytes(newcomer.position)
        if room_bytes < 0:
            return False
        doublings_per_tick = DOUBLINGS_PER_TURNOVER / (len(self._in_ram) + len(self._on_device))
        while self.ram_bytes > room_bytes:
            cheapest = min(
                [*self._in_ram, newcomer], key=lambda each: math.log2(each.worth) + each.used_at * doublings_per_tick
            )
            if cheapest is newcomer:
                return False
            self._set_tier(cheapest, cheapest.state, None)
        return True

    def _drop(self, checkpoint: Checkpoint) -> None:
        """A checkpoint that a sequence holds becomes temporary instead."""
        if checkpoint.is_lasting:
            checkpoint.is_lasting = False
            self._announce(checkpoint, None)
        self._set_tier(checkpoint, checkpoint.state if checkpoint.holders else None, None)

    def _set_tier(self, checkpoint: Checkpoint, state: int | None, blob: bytes | None) -> None:
        """Every change of tier goes through here. A checkpoint that is in neither tier is forgotten."""
        if checkpoint.state is not None and state is None:
            self.give_back(checkpoint.state)
        self.ram_bytes += len(blob or b"") - len(checkpoint.blob or b"")
        checkpoint.state, checkpoint.blob = state, blob
        for tier, content in ((self._on_device, state), (self._in_ram, blob)):
            if content is None:
                tier.pop(checkpoint, None)
            else:
                tier[checkpoint] = None
        is_gone = state is None and blob is None
        if checkpoint.is_lasting:
            self._announce(checkpoint, None if is_gone else "ram" if state is None else "device")
        if is_gone:
            checkpoint.is_lasting = False
            self._doubtful.pop(checkpoint, None)
            parent = checkpoint.key.parent
            del self._by_parent[parent][checkpoint.key.tokens]
            if not self._by_parent[parent]:
                del self._by_parent[parent]

    def _announce(self, checkpoint: Checkpoint, tier: Tier | None) -> None:
        self._cache.announce(IndexedCheckpoint(checkpoint.key.parent, checkpoint.key.tokens), tier)
