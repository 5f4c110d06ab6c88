"""The front end and its clients: what they ask for, and what they must get."""

import itertools

from tests.simulation.model import ROW_BYTES, STOP_TOKEN, VOCAB_SIZE, Script, exact_rows, require, state_after
from warmslot.actors.supervision.output_stream import OutputStream
from warmslot.cache.disk.slot_files import SlotFile, slot_file_path
from warmslot.cache.hashes import unpack
from warmslot.engine.messages import ActionResult, RequestFailure
from warmslot.errors import InvalidRequestError, WarmslotError
from warmslot.requests import ContextShift, EngineRequest, SamplingParams
from warmslot.scheduler.messages import Release, SlotAction, make_queued_requests

TENANTS = (b"", b"first", b"second")
SAMPLINGS = (SamplingParams(seed=1), SamplingParams(seed=1), SamplingParams(seed=1), SamplingParams(seed=2, mirostat=2))
EXPECTED_LOSSES = ("its slot died", "the queue is full", "InjectedError", "cannot restore slot file")


def owner_of(identity, tenant):
    return int(identity.weights + identity.numerics) * len(TENANTS) + TENANTS.index(tenant)


class Reader:
    """Takes one request's outputs from the real Stream, at its own pace."""

    name, speed = "reader", 1

    def __init__(self, front, scripts):
        self._front = front
        self.scripts = {script.request.id: script for script in scripts}
        self.replies = {request_id: [] for request_id in self.scripts}
        self.last_output = None
        self.stream = OutputStream(self.scripts, front.server, front.release, front.has_state)
        self.is_ready = self.stream.ready

    def act(self):
        for _ in range(self._front.rng.choice((1, 8, 64))):
            if not self.stream.ready():
                break
            try:
                self.stream.__anext__().send(None)
            except StopIteration as taken:
                self._check(taken.value)
            except WarmslotError as error:
                self._front.note_loss(str(error))

    def _check(self, output):
        script, reply, seen = self.scripts[output.request_id], self.replies[output.request_id], self._front.seen
        request, self.last_output = script.request, output
        if output.token is not None:
            expected = script.tokens[len(request.prompt) + len(reply) :][:1]
            require([output.token] == expected, "a reply has its own tokens, once each", request.id)
            reply.append(output.token)
            self.stream.hold_back(request.id, len(reply) % 50 * (request.id % 2))
        require(
            output.cached_tokens <= output.read_tokens <= len(request.prompt), "progress is within the prompt", output
        )
        require(sum(output.sources) == output.cached_tokens, "each cached token has a source", output)
        require(request.cache_prompt or not output.cached_tokens, "cache_prompt false reuses nothing", output)
        require(output.accepted_tokens <= min(output.drafted_tokens, len(reply)), "drafts are counted", output)
        if output.finish:
            require(request.prompt + reply == script.tokens, "a reply is complete", output)
            require(output.is_approximate or not script.has_read_approximate, "shifted KV is reported", output)
            self._front.last_turn = request.tenant, output.slot_id, script.sequences()[-1]
            seen.update([f"finish: {output.finish}"])
            seen.update({"cache hit": output.cached_tokens > 0, "context shift": output.is_truncated})
            kinds = [kind for kind, is_so in self._front.setup.kinds.items() if is_so]
            seen.update({f"draft accepted: {kind}": output.accepted_tokens > 0 for kind in kinds})
            seen.update({f"draft rejected: {kind}": output.accepted_tokens < output.drafted_tokens for kind in kinds})
            seen.update({"tail shifted": "tail" in kinds and script.has_read_approximate})
            seen.update({"recomputed": bool(output.recompute_reason)})
            seen.update({"cache reuse": script.has_read_approximate and not output.is_truncated})


class Front:
    def __init__(self, rng, setup, seen):
        self.rng, self.setup, self.seen = rng, setup, seen
        self.server, self.has_state = None, bool(setup.limits.states)
        self.scripts, self.readers, self.slot_actions = {}, {}, {}  # by request id; the last two while they are open
        self.is_closing = False
        self.last_turn = None  # tenant, slot and tokens
        self._ids = itertools.count()
        self._history = [self._words(rng.choice((5, 64, 100, 140))) for _ in range(2)]  # system prompts, then chats

    @property
    def open_readers(self):
        return list(dict.fromkeys(self.readers.values()))

    def arrive(self):
        rng, features, limits = self.rng, self.setup.features, self.setup.limits
        shift = ContextShift(rng.choice((0, 3, 64, 70, 999)), rng.choice((0, 0, 7, 64, 999)))
        fields = {
            "tenant": self._tenant(),
            "sampling": rng.choice(SAMPLINGS),
            "cache_prompt": rng.random() > 0.07,
            "slot_id": rng.randrange(limits.sequences) if "pins" in features and rng.random() < 0.3 else None,
            "anchor_tokens": 0,
            "turn_ends": frozenset([VOCAB_SIZE - 1]),
            "cache_reuse": rng.choice((0, 4, 20)) if "reuse" in features else 0,
            "context_shift": shift if "shifts" in features and rng.random() < 0.6 else None,
        }
        if self.last_turn and rng.random() < 0.35:
            fields["tenant"], fields["slot_id"], earlier = self.last_turn
        else:
            earlier = rng.choice(self._history[:2] + self._history[-rng.choice((1, 3, 12)) :])
        prompt, self.last_turn = self._prompt(earlier, may_edit=fields["cache_reuse"] > 0), None
        fields["anchor_tokens"] = rng.choice((0, rng.randrange(len(prompt))))
        scripts = [self._script(prompt, fields) for _ in range(rng.choice((1, 1, 1, 1, 2, 4)))]
        self._history.append(rng.choice(scripts).tokens)
        self._open(scripts)

    def probe(self):
        """Sends an earlier conversation again, for one token."""
        prompt = self.rng.choice(self._history[-8:])[: self.setup.limits.context_tokens - 1]
        request = EngineRequest(next(self._ids), prompt, SAMPLINGS[0], 1, tenant=self._tenant())
        return request, lambda: self._open([self._cast(request, [1])])

    def cancel(self):
        if request_ids := [*self.readers, *self.slot_actions]:
            if (request_id := self.rng.choice(request_ids)) in self.slot_actions:
                self.release([Release(request_id)])
                return
            reader, scheduler = self.readers[request_id], self.server.scheduler
            is_placed = any(status.is_processing and status.request_id == request_id for status in scheduler.statuses())
            begun = "decoding" if reader.replies[request_id] else "prefill" if reader.last_output else "starting"
            self.seen[f"cancel: {begun if is_placed else 'queued'}"] += 1
            reader.stream.cancel()

    def stop(self):
        """As at a stop string, which takes a token."""
        if request_ids := [request_id for request_id, reader in self.readers.items() if reader.replies[request_id]]:
            request_id = self.rng.choice(request_ids)
            self.readers[request_id].stream.stop(request_id)

    def act_on_slot(self):
        rng, tenant = self.rng, self._tenant()
        slot_id, path = rng.randrange(self.setup.limits.sequences), self._slot_file(tenant)
        action = rng.choice(("save", "save", "restore", "restore", "erase", "clear"))
        if action == "restore":
            self._restore(slot_id, tenant, path)
        else:
            slot_action = SlotAction(
                next(self._ids), slot_id, action, self.server.cache_info.identity.namespace(tenant), path
            )
            self.slot_actions[slot_action.id] = slot_action
            self.server.submit([slot_action])

    def deliver(self, frame):
        for news in frame:
            if reader := self.readers.get(news.request_id):
                reader.stream.deliver(news)
            elif slot_action := self.slot_actions.get(news.request_id):
                self.release([Release(slot_action.id)])
                if isinstance(news, RequestFailure):
                    self.note_loss(news.cause)
                elif isinstance(news, ActionResult) and news.tokens:
                    self.seen[f"slot {slot_action.kind}"] += 1
                    if slot_action.kind == "save":
                        self._check_slot_file(slot_action)

    def release(self, releases):
        for release in releases:
            was_open = self.readers.pop(release.request_id, None) or self.slot_actions.pop(release.request_id, None)
            require(was_open, "a request ends exactly once", release.request_id)
        if not self.is_closing:
            self.server.release(releases)

    def hang_up(self):
        """At shutdown the scheduler is told nothing more."""
        self.is_closing = True
        for reader in self.open_readers:
            reader.stream.cancel()
        self.slot_actions.clear()

    def note_loss(self, cause):
        expected = [kind for kind in EXPECTED_LOSSES if kind in cause]
        require(expected, "a request fails only for an injected fault", cause)
        self.seen[f"loss: {expected[0]}"] += 1

    def _open(self, scripts, slot_file=None):
        reader = Reader(self, scripts)
        self.readers.update(dict.fromkeys(reader.scripts, reader))
        queued_requests = make_queued_requests(
            [script.request for script in scripts], self.server.cache_info.identity, self.has_state
        )
        self.server.submit([queued._replace(slot_file=slot_file) for queued in queued_requests])
        return reader

    def _restore(self, slot_id, tenant, path):
        try:
            file = SlotFile(path)
        except InvalidRequestError:
            return
        tokens, cache_info = unpack(file.tokens), self.server.cache_info
        if file.identity.weights == cache_info.identity.weights and 0 < len(tokens) < cache_info.context_tokens:
            request = EngineRequest(next(self._ids), tokens, SAMPLINGS[0], 0, slot_id=slot_id, tenant=tenant)
            self._open([self._cast(request, [])], path)
            self.seen["slot restore"] += 1

    def _check_slot_file(self, slot_action):
        file = SlotFile(slot_action.path)
        tenant = next(tenant for tenant in TENANTS if file.identity.namespace(tenant) == slot_action.namespace)
        exact = exact_rows(owner_of(file.identity, tenant), unpack(file.tokens))
        is_own = b"".join(file.blobs()) == exact[: file.blob_tokens * ROW_BYTES]
        for position, blob in file.checkpoints():
            rows = exact[: position * ROW_BYTES]
            is_own &= blob == rows[position // 64 * 64 * ROW_BYTES :] + state_after(self.setup.checkpoints.kv, rows)
            self.seen["checkpoint in a slot file"] += 1
        own_scripts = (script for script in self.scripts.values() if script.request.tenant == tenant)
        sent = (tokens for script in own_scripts for tokens in script.sequences())
        tokens = unpack(file.tokens)
        require(
            is_own and any(each[: len(tokens)] == tokens for each in sent), "a slot file is its tenant's", slot_action
        )

    def _slot_file(self, tenant):
        return slot_file_path(self.setup.slot_folder, tenant, self.rng.choice("ab"))

    def _tenant(self):
        return self.rng.choice(TENANTS) if "tenants" in self.setup.features else b""

    def _words(self, count):
        return self.rng.choices(range(1, VOCAB_SIZE), k=count)

    def _prompt(self, earlier, may_edit):
        rng, limit = self.rng, self.setup.limits.context_tokens - 1
        cut = rng.choice((rng.randrange(len(earlier) + 1), rng.randrange(5) * 64 + rng.choice((0, 1, 63))))
        new = self._words(rng.choice((1, 2, 10, 40, 90)))
        edited = earlier[:cut] + new[: rng.choice((0, 5))] + earlier[cut + rng.choice((0, 5, 30)) :] + new[:2]
        prompts = [earlier, earlier + new, earlier + new, earlier[:cut], earlier[:cut] + new, new]
        prompt = rng.choice(prompts + [edited] * (6 if may_edit else 1))
        return (prompt or new)[: limit if rng.random() < 0.5 else limit - rng.randrange(40)]

    def _script(self, prompt, fields):
        rng, room = self.rng, self.setup.limits.context_tokens - len(prompt)
        reply = self._words(rng.choice((0, 1, 2, 3, 5, 5, 9, 9, 20, 40, 70 if rng.random() < 0.8 else 200)))
        if rng.random() < 0.3:  # as greedy choices do, it repeats what others drew
            reply = [1 + (len(prompt) + i) % 7 for i in range(len(reply))]
        max_tokens = len(reply)
        if reply and rng.random() < 0.4:
            reply[-1], max_tokens = STOP_TOKEN, rng.choice((-1, max_tokens + 1))
        request = EngineRequest(
            next(self._ids), prompt, max_tokens=max_tokens, stop_tokens=frozenset([STOP_TOKEN]), **fields
        )
        return self._cast(request, reply if request.context_shift else reply[:room])

    def _cast(self, request, reply):
        cache_info = self.server.cache_info
        self.scripts[request.id] = Script(
            request, owner_of(cache_info.identity, request.tenant), reply, cache_info.context_tokens
        )
        return self.scripts[request.id]
