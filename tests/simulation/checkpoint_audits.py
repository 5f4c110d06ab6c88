"""What must hold of the states and checkpoints of a model that has any."""

from collections import Counter

from tests.simulation.model import exact_rows, require, state_after
from warmslot.cache.hashes import unpack


class CheckpointAudit:
    def __init__(self, server, owners, seen):
        self._server, self._engine, self._owners, self._seen = server, server.engine, owners, seen
        self._checkpoints = server.engine.checkpoints
        self._blobs = {}  # what each checkpoint must hold

    def check(self):
        checkpoints, limits = self._checkpoints, self._server.setup.limits
        live = [slot.seq.state for slot in self._engine._slots if slot.seq]
        states = checkpoints._free + [each.state for each in checkpoints if each.state is not None]
        states += [copy.state for state in live for copy in state._in_flight]
        states += [state._spare for state in live if state._spare is not None]
        require(sorted(states) == list(range(limits.sequences, limits.states)), "no state is leaked", states)

        holders = Counter(checkpoint for state in live for checkpoint in state._trail)
        memory = self._server.runner.runner.states
        for each in checkpoints:
            require(each.holders == holders[each], "no state is leaked", "it counts a holder that is gone")
            require(each.state is not None or (each.is_lasting and not each.holders), "a copy stays on the device")
            if blob := self._blobs.get(each) or self._expected_blob(each):
                on_device = blob if each.state is None else memory.read(each.state, each.position)
                is_intact = each.blob in (None, blob) and on_device == blob
                require(is_intact, "a checkpoint holds the state that its key says", each.position)
        ram_bytes = sum(len(each.blob or b"") for each in checkpoints)
        require(ram_bytes == checkpoints.ram_bytes <= checkpoints.settings.ram_bytes, "checkpoints keep their budget")
        self._seen.update({"checkpoint in RAM": ram_bytes > 0, "checkpoint on the device": bool(holders)})

    def check_at_rest(self):
        self._checkpoints.sweep()
        tree, regions = self._engine.cache.tree, self._engine._regions()
        for each in self._checkpoints:
            require(not each.holders and not each.pins, "no state is leaked", "kept for what has ended")
            parent, tokens = each.key.parent, each.key.tokens
            counts = [tree.closest(parent, tokens)[1], *(region.unsealed_match(parent, tokens) for region in regions)]
            has_pages = max(counts) * 4 == len(tokens) and (tree.get(parent) or parent in self._owners)
            require(has_pages, "a checkpoint goes with its pages", each.position)

    def check_index(self):
        lasting = {(each.key.parent, each.key.tokens) for each in self._checkpoints if each.is_lasting}
        known = self._server.scheduler.replicas[0].index._checkpoints
        indexed = {(parent, tokens) for parent, tails in known.items() for tokens in tails}
        require(indexed == lasting, "the scheduler's index catches up", "with checkpoints")

    def _expected_blob(self, checkpoint):
        """None while the pages before it are not in the tree, which alone tells their tokens."""
        parent = checkpoint.key.parent
        lineage = node.lineage() if (node := self._engine.cache.tree.get(parent)) else []
        owner = self._owners.get(lineage[0].key.parent if lineage else parent)
        if owner is not None:
            tokens = unpack(b"".join(each.key.tokens for each in lineage) + checkpoint.key.tokens)
            self._blobs[checkpoint] = state_after(self._checkpoints.settings.kv, exact_rows(owner, tokens))
        return self._blobs.get(checkpoint)
