"""Kills processes and cuts links on a cluster with ranks and front ends, beside chats over HTTP."""

import http.client
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil

from tests.chaos.network import HEAD, Host, new_cluster
from tests.front_ends.support import front_ends
from tests.server import Server, wait_until

PORT, CHATS, DEVICE_TIMEOUT_S = 8080, 6, 12
FAULTS = ("front end", "rank", "short cut", "device", "long cut", "scheduler", "cut between two", "slot")
_COMMANDS = {"rank": "parallel.worker", "device": "ray::DeviceActor", "slot": "ray::SlotActor"}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def ask(address, body, tokens):
    """Adds the stream's tokens to the list, and raises unless it ends well."""
    with closing(http.client.HTTPConnection(address, PORT, timeout=240)) as connection:
        connection.request("POST", "/completion", json.dumps(body | {"stream": True}))
        for line in (answer := connection.getresponse()):
            if answer.status != 200 or line.startswith(b'data: {"error"'):
                raise AssertionError(f"{address}: {line}")
            if line.startswith(b"data:"):
                tokens += (event := json.loads(line[5:]))["tokens"]
                if event["stop"]:
                    return
    raise ConnectionResetError("the stream ended early")


class Chaos:
    def __init__(self, cluster, rng):
        self.cluster, self.rng, self.hosts = cluster, rng, [Host(cluster, number) for number in (2, 3)]
        self.faults, self.replies, self.is_over = Counter(), [], threading.Event()

    def front_end_at(self, address):
        node = next((host.node for host in self.hosts if host.address == address), self.cluster.head)
        with suppress(psutil.NoSuchProcess):
            return next(iter(front_ends(node.process.pid)), None)
        return None

    @property
    def addresses(self):
        return [HEAD, *(host.address for host in self.hosts)]

    def is_whole(self):
        def health(address):
            with (
                suppress(OSError, http.client.HTTPException),
                closing(http.client.HTTPConnection(address, PORT, 2)) as line,
            ):
                line.request("GET", "/health")
                return json.load(line.getresponse()).get("replicas_ready")
            return 0

        return all(health(address) == 2 for address in self.addresses)

    def chat(self, number):
        """A stream may break only if its front end is lost. Its tokens until then are checked all the same."""
        rng, address = type(self.rng)(number), self.addresses[number % len(self.addresses)]
        history = system = list(range(5 + number % 2, 155))
        while not self.is_over.is_set():
            prompt, tokens, front_end = history + rng.choices(range(5, 300), k=30), [], self.front_end_at(address)
            body = {"prompt": prompt, "n_predict": rng.randrange(50, 400), "seed": rng.randrange(1 << 30)}
            body |= {"ignore_eos": True, "return_tokens": True}
            try:
                ask(address, body, tokens)
                self.replies.append((body, tokens, True))
                history = prompt + tokens if len(history) < 900 else system
            except (OSError, http.client.HTTPException):
                time.sleep(1)
                if tokens:
                    assert not is_alive(front_end), f"a stream broke although its front end at {address} lives"
                    self.replies.append((body, tokens, False))

    def cause(self, fault):
        host, other = self.rng.sample(self.hosts, 2)
        if fault == "front end":
            self.front_end_at(self.rng.choice(self.addresses)).kill()
        elif fault == "scheduler":
            self.cluster.head.processes("ray::Scheduler")[0].kill()
        elif fault in _COMMANDS:
            named = [each for each in host.node.processes() if _COMMANDS[fault] in " ".join(each.cmdline())]
            self.rng.choice(named).kill()
        elif fault == "cut between two":
            host.set_route(other, is_up=False)
            time.sleep(2 * DEVICE_TIMEOUT_S)
            host.set_route(other, is_up=True)
        else:
            host.set_link(is_up=False)
            time.sleep(2 if fault == "short cut" else 3 * DEVICE_TIMEOUT_S)
            if fault == "long cut":  # Ray takes no node back that it has given up
                host.node.kill()
            host.set_link(is_up=True)
            if fault == "long cut":
                host.start()
        self.faults[fault] += 1
        time.sleep(2)
        wait_until(self.is_whole, 240)


def disturb_cluster(model, rng, count):
    """Returns the faults by kind, and the numbers of whole streams and of those that broke with their front end."""
    with closing(new_cluster()) as cluster:
        chaos = Chaos(cluster, rng)
        flags = ["--ray-address", cluster.address, "--replicas", 2, "--device", "cpu", "-sm", "tensor", "-ts", "1,1"]
        flags += ["--front-ends", ",".join(chaos.addresses), "--host", "0.0.0.0", "--port", PORT, "-np", 3, "-t", 2]
        with Server("-m", model, *flags, "--device-timeout", DEVICE_TIMEOUT_S, env=cluster.variables) as server:
            with ThreadPoolExecutor(CHATS) as pool:
                chats = [pool.submit(chaos.chat, number) for number in range(CHATS)]
                try:
                    for number in range(count):
                        time.sleep(rng.uniform(1, 3))
                        logged = len(server.log)
                        try:
                            chaos.cause(fault := FAULTS[number % len(FAULTS)])
                        finally:
                            print(f"{fault}:", *(each for each in server.log[logged:] if " I " not in each), flush=True)
                finally:
                    chaos.is_over.set()
            for each in chats:
                each.result()
            wait_until(lambda: not any(slot["is_processing"] for slot in server.json("/slots")))
    with Server("-m", model, "-np", 1, "-t", 1) as lone:
        for body, tokens, is_whole in chaos.replies:
            expected = lone.json("/completion", body | {"cache_prompt": False})["tokens"]
            assert tokens == expected[: None if is_whole else len(tokens)], body
    whole = sum(is_whole for _, _, is_whole in chaos.replies)
    return chaos.faults, whole, len(chaos.replies) - whole
