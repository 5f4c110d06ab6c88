"""Mixed dialects and cancels on a tiny pool. It fails at a 5xx, at memory that grows, or at a page that is lost."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from tests.http.wire import wait_for_idle
from tests.server import Server
from tests.tiny_models import write_tiny_model

POOL_TOKENS = 1024
CLIENTS = 8
MAX_GROWTH = 0.03
"""Memory may grow this much from the second quarter to the last. The first fills the tiers and the stores."""

WORDS = ["river", "stone", "été", "東京", "slot", "cache", "\n", "{", '"', "🙂"]
SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}


def request(rng, history):
    system = rng.choice(["Be brief. " * 15, "Be kind. " * 20])
    text = system + "".join(turn["content"] for turn in history)
    chat = {"messages": [{"role": "system", "content": system}, *history]}
    route, body = rng.choice(
        [
            ("/v1/chat/completions", chat | {"n": rng.choice([1, 1, 3])}),
            ("/v1/chat/completions", chat | {"json_schema": SCHEMA}),
            ("/v1/messages", {"system": system, "messages": history}),
            ("/v1/responses", {"instructions": system, "input": history, "store": False}),
            ("/v1/completions", {"prompt": text, "stop": ["a", "bc"], "logprobs": 2}),
            ("/completion", {"prompt": text, "n_cache_reuse": 16, "id_slot": rng.randrange(-1, 4)}),
            ("/v1/embeddings", {"input": text[-200:]}),
        ]
    )
    return route, body | {"max_tokens": rng.randrange(1, 120), "stream": rng.random() < 0.6}


async def client(session, rng, deadline, seen):
    history = []
    while time.monotonic() < deadline:
        history = history if sum(len(turn["content"].encode()) + 24 for turn in history) < 550 else []
        history.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=rng.randrange(1, 20)))})
        route, body = request(rng, history)
        patience_s = rng.uniform(0, 0.3) if rng.random() < 0.3 else 120
        try:
            async with asyncio.timeout(patience_s), session.post(route, json=body) as response:
                answer = await response.read()
            assert response.status == 200 and b'"error":{' not in answer, (route, response.status, answer[-500:])
            seen[route] += 1
        except TimeoutError:
            assert patience_s < 1, f"{route} hung"
            seen["cancelled"] += 1
        history.append({"role": "assistant", "content": " ".join(rng.choices(WORDS, k=5))})


async def watch(server, session, deadline, samples_mb):
    front_end = psutil.Process(server.process.pid)
    while time.monotonic() < deadline:
        await asyncio.sleep(2)
        for route in ("/metrics", "/overview", "/slots"):
            async with session.get(route) as response:
                assert response.status == 200, (route, await response.text())
        samples_mb.append(sum(each.memory_info().rss for each in (front_end, *front_end.children(True))) / 1e6)


async def soak(server, arguments):
    deadline, seen, samples_mb = time.monotonic() + 60 * arguments.minutes, Counter(), []
    async with aiohttp.ClientSession(server.url) as session, asyncio.TaskGroup() as tasks:
        tasks.create_task(watch(server, session, deadline, samples_mb))
        for number in range(CLIENTS):
            tasks.create_task(client(session, random.Random(f"{arguments.seed} {number}"), deadline, seen))
    return seen, samples_mb


def main(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        model = write_tiny_model(Path(scratch, "model"), arguments.family, context=POOL_TOKENS)
        flags = ["-np", 4, "-kvu", "-c", POOL_TOKENS, "-t", 1, "--cache-ram", 2, "--checkpoint-ram", 2, "--metrics"]
        flags += ["--kv-disk-dir", Path(scratch, "kv"), "--kv-disk-space-mb", 16, "--kv-cache-min-tokens", 256]
        with Server("-m", model, *flags, "--spec-type", "ngram-simple", "--embeddings") as server:
            seen, samples_mb = asyncio.run(soak(server, arguments))
            wait_for_idle(server)
            for slot_id in range(4):  # a slot holds on to shifted KV
                server.json("/completion", {"prompt": "a", "n_predict": 1, "id_slot": slot_id})
            time.sleep(2)  # the device hears of the end after the client
            metrics = server.metrics()
            alarms = [line for line in server.log if "Traceback" in line or " ERROR " in line]
    size = len(samples_mb) // 4
    quarters = [round(statistics.median(samples_mb[start : start + size])) for start in range(0, 4 * size, size)]
    pages = {state: int(metrics[f"warmslot_pool_pages 0 {state}"]) for state in ("free", "cached", "held")}
    print(f"{seen.total()} requests: {dict(seen)}")
    print(f"{metrics['warmslot_pauses_total 0']:.0f} preemptions; final pages: {pages}; RSS by quarter: {quarters} MB")
    assert not alarms, alarms
    assert pages["free"] + pages["cached"] == POOL_TOKENS // 64, "a page is lost"
    assert quarters[3] <= quarters[1] * (1 + MAX_GROWTH), "memory grows"


parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--family", default="llama")
main(parser.parse_args())
