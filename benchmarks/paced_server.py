"""Runs `warmslot serve` with a device that computes nothing, and only emits tokens at a set pace.

The front end is the real one, and calls a real scheduler actor. That passes each request straight to the device, so
that on a small machine the slots do not take the front end's CPU.
"""

import os
import pickle
import socket
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass

from warmslot.actors.device import DeviceActor
from warmslot.actors.scheduler import SchedulerActor
from warmslot.cache.hashes import unpack
from warmslot.engine.start import MAX_LEAD_TOKENS
from warmslot.requests import EngineOutput

SOCKET_VARIABLE = "PACED_SOCKET"
"""The device takes requests on this Unix datagram socket, and a bare number as its new steps a second."""

WORDS = 200
"""A reply repeats this many of its prompt's tokens."""


@dataclass(slots=True)
class _Stream:
    prompt_tokens: int
    words: list[int]
    max_tokens: int
    sent: int = 0
    taken: int = 0


class _PacedEngine:
    def __init__(self, wake):
        self._streams, self._arrivals, self._wake = {}, deque(), wake
        self._step_s = self._due_at = 0.0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(os.environ[SOCKET_VARIABLE])
        threading.Thread(target=self._listen, daemon=True).start()

    def step(self):
        while self._arrivals:
            self._streams.update([self._arrivals.popleft()])
        ready = [each for each in self._streams.items() if each[1].sent - each[1].taken < MAX_LEAD_TOKENS]
        if ready:
            self._due_at = max(self._due_at + self._step_s, time.monotonic() - self._step_s)
            time.sleep(max(0.0, self._due_at - time.monotonic()))
        return [self._output(*each) for each in ready]

    def acknowledge(self, request_id, taken_tokens, held_tokens=0):
        if stream := self._streams.get(request_id):
            stream.taken = taken_tokens

    def halt(self, request_id):
        self._streams.pop(request_id, None)

    def _output(self, request_id, stream):
        token, elapsed_ms, count = (
            stream.words[stream.sent % WORDS],
            stream.sent * self._step_s * 1e3,
            stream.prompt_tokens,
        )
        stream.sent += 1
        finish = "limit" if stream.sent == stream.max_tokens and self._streams.pop(request_id) else None
        return EngineOutput(request_id, 0, count - 1, count, 1.0, elapsed_ms, token, None, (), finish)

    def _listen(self):
        while True:
            if isinstance(message := pickle.loads(self._socket.recv(1 << 16)), int | float):
                self._step_s = 1 / message
            else:
                self._arrivals.append((message[0], _Stream(*message[1:])))
                self._wake()


class PacedDevice(DeviceActor):
    def _load(self, *arguments):
        info = super()._load(*arguments)
        engine, paced = self._sleeper.engine, _PacedEngine(self._channel.wake)
        engine.step, engine.acknowledge, engine.halt = paced.step, paced.acknowledge, paced.halt
        return info


class PassingScheduler(SchedulerActor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._scheduler.submit, self._socket = self._pass_on, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def _pass_on(self, submission):
        for each in submission:
            words = unpack(each.prompt.packed[-4 * (WORDS + 32) :])
            message = each.id, len(each.prompt), words, each.request.max_tokens
            self._socket.sendto(pickle.dumps(message), os.environ[SOCKET_VARIABLE])


if __name__ == "__main__":
    from benchmarks import paced_server  # so that Ray finds the classes under this name
    from warmslot import cli
    from warmslot.actors.supervision import replica, supervisor

    replica.DeviceActor, supervisor.SchedulerActor = paced_server.PacedDevice, paced_server.PassingScheduler
    sys.exit(cli.main())
