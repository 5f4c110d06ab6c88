"""Measures ten times the usual prompt, messages, tools and connections. A tiny model leaves the server's own cost."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil

from tests.families import TEMPLATES
from tests.server import Server
from tests.tiny_models import write_tiny_model

RUNS = 5


def chat(messages, **fields):
    return {"messages": messages, "max_tokens": 1} | fields


def user(text):
    return {"role": "user", "content": text}


def tool(number):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {"type": "function", "function": {"name": f"tool{number}", "description": "Acts.", "parameters": parameters}}


def turns(count):
    return [{"role": ("user", "assistant")[number % 2], "content": f"Turn {number}."} for number in range(count + 1)]


REQUESTS = {  # each with its usual size, and the bodies that are sent at once
    "prompt tokens": (10_000, lambda size: [chat([user("word " * (size // 5))])]),
    "messages": (200, lambda size: [chat(turns(size))]),
    "tools": (40, lambda size: [chat([user("Go.")], tools=list(map(tool, range(size))))]),
    "connections": (100, lambda size: [chat([user(f"Hi {n}")], max_tokens=8, stream=True) for n in range(size)]),
}


async def timed(server, bodies):
    async def send(body):
        async with session.post("/v1/chat/completions", json=body) as response:
            answer = await response.read()
            assert response.status == 200, answer

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(600)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        started_at = time.perf_counter()
        await asyncio.gather(*map(send, bodies))
        return time.perf_counter() - started_at


def peak_mb(server):
    """Returns the front end's peak memory since the last call."""
    folder = Path(f"/proc/{server.process.pid}")
    peak_kb = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0])
    (folder / "clear_refs").write_text("5")
    return peak_kb / 1000


def main():
    with tempfile.TemporaryDirectory() as scratch:
        model = write_tiny_model(Path(scratch), context=131072, num_hidden_layers=1)
        with Server("-m", model, "--chat-template-file", TEMPLATES / "qwen3.jinja", "-c", 131072) as server:
            asyncio.run(timed(server, [chat([user("Hi")])]))
            for name, (usual, bodies_of) in REQUESTS.items():
                start_mb, costs = psutil.Process(server.process.pid).memory_info().rss / 1e6, []
                for size in (usual, 10 * usual):
                    peak_mb(server)
                    _, *cached_s = (asyncio.run(timed(server, bodies_of(size))) for _ in range(1 + RUNS))
                    costs.append((statistics.median(cached_s), max(0, peak_mb(server) - start_mb)))
                (usual_s, usual_mb), (large_s, large_mb) = costs
                print(
                    f"{usual:,} and {10 * usual:,} {name}: {usual_s * 1000:.0f} and {large_s * 1000:.0f} ms "
                    f"({large_s / usual_s:.1f}x), {usual_mb:.0f} and {large_mb:.0f} MB more at the peak",
                    flush=True,
                )


if __name__ == "__main__":
    main()
