"""The front end and its clients: what they ask for, and what they must get."""

import itertools

from tests.simulation.model import ROW_BYTES, STOP_TOKEN, VOCAB_SIZE, Script, exact_rows, require, state_after
from warmslot.actors.supervision.output_stream import Stream
from warmslot.cache.disk.slot_files import SlotFile, slot_file_path
from warmslot.cache.hashes import unpack
from warmslot.errors import InvalidRequestError, WarmslotError
from warmslot.requests import ContextShift, Job, Sampling
from warmslot.scheduler.messages import Done, Errand, Loss, Release, issue_tickets

TENANTS = (b"", b"first", b"second")
SAMPLINGS = (Sampling(seed=1), Sampling(seed=1), Sampling(seed=1), Sampling(seed=2, mirostat=2))
EXPECTED_LOSSES = ("its slot died", "the queue is full", "InjectedError", "cannot restore slot file")


def owner_of(identity, tenant):
    return int(identity.weights + identity.numerics) * len(TENANTS) + TENANTS.index(tenant)


class Reader:
    """Takes one request's outputs from the real Stream, at its own pace."""

    name, speed = "reader", 1

    def __init__(self, front, scripts):
        self._front = front
        self.scripts = {script.job.id: script for script in scripts}
        self.replies = {job_id: [] for job_id in self.scripts}
        self.last_output = None
        self.stream = Stream(self.scripts, front.server, front.release, front.has_state)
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
        script, reply, seen = self.scripts[output.job_id], self.replies[output.job_id], self._front.seen
        job, self.last_output = script.job, output
        if output.token is not None:
            expected = script.tokens[len(job.prompt) + len(reply) :][:1]
            require([output.token] == expected, "a reply has its own tokens, once each", job.id)
            reply.append(output.token)
            self.stream.hold_back(job.id, len(reply) % 50 * (job.id % 2))
        require(output.cached_tokens <= output.read_tokens <= len(job.prompt), "progress is within the prompt", output)
        require(sum(output.sources) == output.cached_tokens, "each cached token has a source", output)
        require(job.cache_prompt or not output.cached_tokens, "cache_prompt false reuses nothing", output)
        require(output.accepted_tokens <= min(output.drafted_tokens, len(reply)), "drafts are counted", output)
        if output.finish:
            require(job.prompt + reply == script.tokens, "a reply is complete", output)
            require(output.is_approximate or not script.has_read_approximate, "shifted KV is reported", output)
            self._front.last_turn = job.tenant, output.slot_id, script.sequences()[-1]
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
        self.server, self.has_state = None, bool(setup.capacity.states)
        self.scripts, self.readers, self.errands = {}, {}, {}  # by job id; the last two while they are open
        self.is_closing = False
        self.last_turn = None  # tenant, slot and tokens
        self._ids = itertools.count()
        self._history = [self._words(rng.choice((5, 64, 100, 140))) for _ in range(2)]  # system prompts, then chats

    @property
    def open_readers(self):
        return list(dict.fromkeys(self.readers.values()))

    def arrive(self):
        rng, features, capacity = self.rng, self.setup.features, self.setup.capacity
        shift = ContextShift(rng.choice((0, 3, 64, 70, 999)), rng.choice((0, 0, 7, 64, 999)))
        fields = {
            "tenant": self._tenant(),
            "sampling": rng.choice(SAMPLINGS),
            "cache_prompt": rng.random() > 0.07,
            "slot_id": rng.randrange(capacity.sequences) if "pins" in features and rng.random() < 0.3 else None,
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
        prompt = self.rng.choice(self._history[-8:])[: self.setup.capacity.context_tokens - 1]
        job = Job(next(self._ids), prompt, SAMPLINGS[0], 1, tenant=self._tenant())
        return job, lambda: self._open([self._cast(job, [1])])

    def cancel(self):
        if job_ids := [*self.readers, *self.errands]:
            if (job_id := self.rng.choice(job_ids)) in self.errands:
                self.release([Release(job_id)])
                return
            reader, scheduler = self.readers[job_id], self.server.scheduler
            is_placed = any(status.is_processing and status.job_id == job_id for status in scheduler.statuses())
            begun = "decoding" if reader.replies[job_id] else "prefill" if reader.last_output else "starting"
            self.seen[f"cancel: {begun if is_placed else 'queued'}"] += 1
            reader.stream.cancel()

    def stop(self):
        """As at a stop string, which takes a token."""
        if job_ids := [job_id for job_id, reader in self.readers.items() if reader.replies[job_id]]:
            job_id = self.rng.choice(job_ids)
            self.readers[job_id].stream.stop(job_id)

    def act_on_slot(self):
        rng, tenant = self.rng, self._tenant()
        slot_id, path = rng.randrange(self.setup.capacity.sequences), self._slot_file(tenant)
        action = rng.choice(("save", "save", "restore", "restore", "erase", "clear"))
        if action == "restore":
            self._restore(slot_id, tenant, path)
        else:
            errand = Errand(next(self._ids), slot_id, action, tenant, path)
            self.errands[errand.id] = errand
            self.server.submit([errand])

    def deliver(self, frame):
        for news in frame:
            if reader := self.readers.get(news.job_id):
                reader.stream.deliver(news)
            elif errand := self.errands.get(news.job_id):
                self.release([Release(errand.id)])
                if isinstance(news, Loss):
                    self.note_loss(news.cause)
                elif isinstance(news, Done) and news.tokens:
                    self.seen[f"slot {errand.action}"] += 1
                    if errand.action == "save":
                        self._check_slot_file(errand)

    def release(self, releases):
        for release in releases:
            was_open = self.readers.pop(release.job_id, None) or self.errands.pop(release.job_id, None)
            require(was_open, "a request ends exactly once", release.job_id)
        if not self.is_closing:
            self.server.release(releases)

    def hang_up(self):
        """At shutdown the scheduler is told nothing more."""
        self.is_closing = True
        for reader in self.open_readers:
            reader.stream.cancel()
        self.errands.clear()

    def note_loss(self, cause):
        expected = [kind for kind in EXPECTED_LOSSES if kind in cause]
        require(expected, "a request fails only for an injected fault", cause)
        self.seen[f"loss: {expected[0]}"] += 1

    def _open(self, scripts, slot_file=None):
        reader = Reader(self, scripts)
        self.readers.update(dict.fromkeys(reader.scripts, reader))
        tickets = issue_tickets([script.job for script in scripts], self.server.facts.identity, self.has_state)
        self.server.submit([ticket._replace(slot_file=slot_file) for ticket in tickets])
        return reader

    def _restore(self, slot_id, tenant, path):
        try:
            file = SlotFile(path)
        except InvalidRequestError:
            return
        tokens, facts = unpack(file.tokens), self.server.facts
        if file.identity.weights == facts.identity.weights and 0 < len(tokens) < facts.context_tokens:
            job = Job(next(self._ids), tokens, SAMPLINGS[0], 0, slot_id=slot_id, tenant=tenant)
            self._open([self._cast(job, [])], path)
            self.seen["slot restore"] += 1

    def _check_slot_file(self, errand):
        file = SlotFile(errand.path)
        exact = exact_rows(owner_of(file.identity, errand.tenant), unpack(file.tokens))
        is_own = b"".join(file.images()) == exact[: file.image_tokens * ROW_BYTES]
        for position, image in file.checkpoints():
            rows = exact[: position * ROW_BYTES]
            is_own &= image == rows[position // 64 * 64 * ROW_BYTES :] + state_after(self.setup.checkpoints.kv, rows)
            self.seen["checkpoint in a slot file"] += 1
        own_scripts = (script for script in self.scripts.values() if script.job.tenant == errand.tenant)
        sent = (tokens for script in own_scripts for tokens in script.sequences())
        tokens = unpack(file.tokens)
        require(is_own and any(each[: len(tokens)] == tokens for each in sent), "a slot file is its tenant's", errand)

    def _slot_file(self, tenant):
        return slot_file_path(self.setup.slot_folder, tenant, self.rng.choice("ab"))

    def _tenant(self):
        return self.rng.choice(TENANTS) if "tenants" in self.setup.features else b""

    def _words(self, count):
        return self.rng.choices(range(1, VOCAB_SIZE), k=count)

    def _prompt(self, earlier, may_edit):
        rng, limit = self.rng, self.setup.capacity.context_tokens - 1
        cut = rng.choice((rng.randrange(len(earlier) + 1), rng.randrange(5) * 64 + rng.choice((0, 1, 63))))
        new = self._words(rng.choice((1, 2, 10, 40, 90)))
        edited = earlier[:cut] + new[: rng.choice((0, 5))] + earlier[cut + rng.choice((0, 5, 30)) :] + new[:2]
        prompts = [earlier, earlier + new, earlier + new, earlier[:cut], earlier[:cut] + new, new]
        prompt = rng.choice(prompts + [edited] * (6 if may_edit else 1))
        return (prompt or new)[: limit if rng.random() < 0.5 else limit - rng.randrange(40)]

    def _script(self, prompt, fields):
        rng, room = self.rng, self.setup.capacity.context_tokens - len(prompt)
        reply = self._words(rng.choice((0, 1, 2, 3, 5, 5, 9, 9, 20, 40, 70 if rng.random() < 0.8 else 200)))
        if rng.random() < 0.3:  # as greedy choices do, it repeats what others drew
            reply = [1 + (len(prompt) + i) % 7 for i in range(len(reply))]
        max_tokens = len(reply)
        if reply and rng.random() < 0.4:
            reply[-1], max_tokens = STOP_TOKEN, rng.choice((-1, max_tokens + 1))
        job = Job(next(self._ids), prompt, max_tokens=max_tokens, stop_tokens=frozenset([STOP_TOKEN]), **fields)
        return self._cast(job, reply if job.context_shift else reply[:room])

    def _cast(self, job, reply):
        facts = self.server.facts
        self.scripts[job.id] = Script(job, owner_of(facts.identity, job.tenant), reply, facts.context_tokens)
        return self.scripts[job.id]
