"""Tokens that travel together as a run arrive as the same outputs, in the same order."""

import random
import socket
from collections import defaultdict
from contextlib import suppress

import pytest

from warmslot.actors.transport.token_socket import FRONT_END_NUMBERS, DeviceEnd, FrontEnd
from warmslot.engine.messages import RequestFailure, TokenRun
from warmslot.requests import EngineOutput


class Reader:
    """A front end that reads only when it is told to."""

    def __init__(self):
        self.socket, self.device_side = socket.socketpair()
        self.socket.setblocking(False)
        self.device_side.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        self.by_request, self.longest_run = defaultdict(list), 0
        self.protocol = FrontEnd(self._hear)

    def _hear(self, news, _):
        each = news.outputs() if isinstance(news, TokenRun) else [news]
        self.by_request[news.request_id] += each
        self.longest_run = max(self.longest_run, len(each))

    def read(self):
        with suppress(BlockingIOError):
            while True:
                self.protocol.buffer_updated(self.socket.recv_into(self.protocol.get_buffer(0)))


@pytest.fixture
def readers():
    yield (both := [Reader(), Reader()])
    for reader in both:
        reader.socket.close()
        reader.device_side.close()


def output(request_id, step, **fields):
    return EngineOutput(request_id, 0, 0, 9, 1.0, float(step), step, None, (), None)._replace(**fields)


def drain(device, readers):
    for _ in range(500):
        device.wake()
        device.exchange(wait=True)
        for reader in readers:
            reader.read()


@pytest.mark.parametrize("read_chance", [1, 0.02])
def test_each_front_end_gets_exactly_the_outputs_of_its_requests(readers, read_chance):
    device, rng, sent = DeviceEnd(readers[0].device_side), random.Random(0), defaultdict(list)
    device.add_front_end(1, readers[1].device_side)
    ids = [tick * FRONT_END_NUMBERS + number for tick in range(4) for number in (0, 1)]
    kinds = [{}] * 20 + [{"logprob": -1.0}, {"token": None}, {"drafted_tokens": 1}, {"is_truncated": True}]
    for step in range(1000):
        device.queue_outputs(outputs := [output(each, step, **rng.choice(kinds)) for each in rng.choices(ids, k=6)])
        for each in outputs:
            sent[each.request_id].append(each)
        device.exchange(wait=False)
        for reader in readers * (rng.random() < read_chance):
            reader.read()
    for request_id in ids:
        sent[request_id].append(last := RequestFailure(request_id, "") if request_id % 3 else output(request_id, 1))
        device.queue_news(last) if request_id % 3 else device.queue_outputs([last])
    drain(device, readers)
    for number, reader in enumerate(readers):
        assert reader.by_request == {each: sent[each] for each in ids if each % FRONT_END_NUMBERS == number}
        assert reader.longest_run > 5


def test_the_end_of_a_request_is_sent_at_once_and_hurries_no_other(readers, monkeypatch):
    monkeypatch.setattr("warmslot.actors.transport.token_socket.time.monotonic", lambda: 1.0)
    device, reader = DeviceEnd(readers[0].device_side), readers[0]
    device.exchange(wait=False)
    device.queue_outputs([output(1, 5), output(2, 5)])
    device.queue_outputs([output(1, 6, finish="eos"), output(2, 6)])
    device.exchange(wait=False)
    reader.read()
    assert reader.by_request == {1: [output(1, 5), output(1, 6, finish="eos")]}


def test_a_lost_front_end_leaves_the_others_served(readers):
    device = DeviceEnd(readers[0].device_side)
    device.add_front_end(1, readers[1].device_side)
    readers[1].socket.close()
    device.queue_outputs([output(0, 5), output(1, 5)])
    drain(device, readers[:1])
    assert readers[0].by_request[0] == [output(0, 5)]


def test_a_front_end_that_connects_during_a_long_step_hears_of_it(readers):
    device, late = DeviceEnd(readers[0].device_side), readers[1]
    device.announce_long_step(30)
    device.add_front_end(1, late.device_side)
    late.read()
    assert late.protocol.overdue_pings == -30
    device.announce_long_step(0)
    late.read()
    assert late.protocol.overdue_pings == 0
