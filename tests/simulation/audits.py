"""What must hold of a server's state. This reads private attributes, to count for itself what they claim."""

import os
from collections import Counter

from tests.simulation.checkpoint_audits import CheckpointAudit
from tests.simulation.clients import TENANTS, owner_of
from tests.simulation.model import PAGE_BYTES, exact_rows, require
from warmslot.cache.disk.index import BASE_BYTES
from warmslot.cache.hashes import unpack
from warmslot.kernels.paging import pages_for
from warmslot.requests import EngineOutput
from warmslot.slot.slot import SlotState

DISK_PAGE_BYTES = 8192  # of the budget
MAX_STEPS_WITHOUT_PROGRESS = 12


class DeviceAudit:
    def __init__(self, server, seen):
        self._server, self._engine, self._seen = server, server.engine, seen
        identity = server.cache_info.identity
        self._owners = {identity.namespace(tenant): owner_of(identity, tenant) for tenant in TENANTS}
        self._blobs = {}  # what each node must hold
        self._checkpoints = self._engine.checkpoints and CheckpointAudit(server, self._owners, seen)
        self._finished, self._seqs = set(), {}
        self._waiting = None, 0  # the oldest seq that could go on, and the step in which it last did

    def check(self):
        regions = [slot.region for slot in self._engine._slots]
        nodes = list(self._engine.cache.tree)
        self._check_pages(regions, nodes)
        self._check_tree(regions, nodes)
        self._check_requests()
        if self._checkpoints:
            self._checkpoints.check()

    def check_at_rest(self):
        engine, scheduler = self._engine, self._server.scheduler
        is_busy = scheduler.queued_requests or any(status.is_processing for status in scheduler.statuses())
        require(not is_busy and not engine._seqs, "nothing is left of a request that has ended")
        is_saving = engine.saves.unfinished or engine.saves._rescued or engine.saves._handed_out
        require(not is_saving and not any(node.savers for node in engine.cache.tree), "every save ends")
        require(not engine.pool.held_count, "no page is leaked", "held for a step")
        for region in (slot.region for slot in engine._slots):
            may_hold = region.is_approximate or self._server.setup.keeps_idle_pages
            require(may_hold or not region.pages, "no page is leaked", "held by an idle slot")
        for slot_id, process in self._server.slots.items():
            record, region = process.slot.record, engine._slots[slot_id].region
            require(process.slot.state is SlotState.IDLE, "nothing is left of a request that has ended", slot_id)
            is_right = (record.tokens.packed == region.tokens.tobytes()) or not record.is_certain
            require(is_right, "a slot's record is its region's", slot_id, len(record.tokens), len(region.tokens))
        if self._checkpoints:
            self._checkpoints.check_at_rest()
        scheduler.update_index(engine.cache.take_index_changes())
        tiers = {node.key.hash: "ram" if node.blob else "device" for node in engine.cache.tree if node.is_full}
        require(scheduler.replicas[0].index._tiers == tiers, "the scheduler's index catches up")
        if self._checkpoints:
            self._checkpoints.check_index()

    def _check_pages(self, regions, nodes):
        pool = self._engine.pool
        pages = pool._free + [page for _, page in pool._held] + [node.page for node in nodes if node.page is not None]
        for region in regions:
            sealed = len(region.sealed)
            require(region.pages[:sealed] == [node.page for node in region.sealed], "a held page stays in place")
            pages += region.pages[sealed:]
        require(len(set(pages)) == len(pages), "a page has one owner", pages)
        require(len(pages) == pool.size, "no page is leaked", pages)

    def _check_tree(self, regions, nodes):
        cache, memory = self._engine.cache, self._server.runner.runner.pages
        holders = Counter(node for region in regions for node in region.sealed)
        ram_bytes = device_pages = 0
        for node in nodes:
            blob = self._blobs.get(node) or self._expected_blob(node)
            if node.page is None:
                ram_bytes += len(blob)
                is_intact = cache.rows(node, node.count) == blob
            else:
                device_pages += 1
                is_intact = memory[node.page].startswith(blob) and (not node.parent or node.parent.page is not None)
            require(is_intact, "a sealed page holds the KV that its hash says", node.depth, node.count, node.page)
            require(node.holders == holders.get(node, 0), "no page is leaked", "it counts a holder that is gone")
            require(not node.parent or node.parent in cache.tree, "a cached page has all before it")
        counts = (cache.ram_bytes, cache.device_pages, cache.held_pages)
        require(counts == (ram_bytes, device_pages, len(holders)), "the tiers' counts are right", counts)
        limit = self._server.setup.ram_bytes
        require(limit is None or ram_bytes <= limit, "the RAM tier keeps its budget", ram_bytes)
        self._seen["page in RAM"] += ram_bytes > 0

    def _expected_blob(self, node):
        lineage = node.lineage()
        tokens = unpack(b"".join(each.key.tokens for each in lineage))
        owner = self._owners.get(lineage[0].key.parent)
        require(owner is not None, "a page belongs to a tenant")
        self._blobs[node] = exact_rows(owner, tokens)[(len(lineage) - 1) * PAGE_BYTES :]
        return self._blobs[node]

    def _check_requests(self):
        advanced = set()
        for output in self._server.news:
            if isinstance(output, EngineOutput):
                require(output.request_id not in self._finished, "a request ends exactly once", output)
                advanced.add(output.request_id)
                if output.finish:
                    self._finished.add(output.request_id)
        self._server.news.clear()
        seqs, step = self._engine._seqs.values(), self._engine._overlap.submitted_steps
        for seq in seqs:
            require(self._seqs.setdefault(seq.request.id, seq) is seq, "a request begins at most once", seq.request.id)
            if not seq.tokens_in_flight:
                require(len(seq.region.pages) <= pages_for(seq.length), "no page is leaked", "reserved for a draft")
            self._seen["request preempted"] += seq.region.length < seq.reached_tokens and not seq.dropped_tokens
            self._seen["reader lags"] += seq.waits_for_receiver
        oldest = next((seq for seq in seqs if not seq.waits_for_receiver), None)
        # One that shares a prefix in flight advances when its leader does.
        if (
            not oldest
            or oldest is not self._waiting[0]
            or any(r.request.id in advanced for r in (oldest, *oldest.prefix_sharers))
        ):
            self._waiting = oldest, step
        require(step - self._waiting[1] <= MAX_STEPS_WITHOUT_PROGRESS, "no request starves on the device")


def check_disk_budget(folder, budget_bytes):
    pages = sum(not name.startswith("index") for name in os.listdir(folder))  # noqa: PTH208 (it is hot)
    require(BASE_BYTES + pages * DISK_PAGE_BYTES <= budget_bytes, "the disk tier keeps its budget", pages)
    return pages
