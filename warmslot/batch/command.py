"""Runs the lines through a server of its own, on a private socket, so that each gets just what a client would."""

import asyncio
import logging
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import aiohttp
import msgspec

from warmslot.actors.ray_host.job import has_uploaded_folder
from warmslot.batch.provenance import describe
from warmslot.batch.requests import Line, read_lines, request_at
from warmslot.batch.results import Results
from warmslot.errors import StartupError, WarmslotError
from warmslot.kernels.progress import Progress
from warmslot.serve import serve
from warmslot.settings import RouterSettings, Settings

if TYPE_CHECKING:
    from warmslot.actors.supervision.runtime import Runtime
    from warmslot.api.http.server import HttpServer
    from warmslot.loading.model import Model

log = logging.getLogger("warmslot.batch")

REQUESTS_PER_SLOT = 2
"""This many requests are open at once, so that no slot waits for its next one to be tokenised."""


def batch(source: Path, target: Path, settings: Settings) -> None:
    if settings.router.is_router:
        raise StartupError(
            "a batch runs on one model: give it with -m or -hf, not with --models-dir or --models-preset"
        )
    if not settings.verbose:
        logging.getLogger("warmslot.http").setLevel(logging.WARNING)
    if has_uploaded_folder() and not target.is_absolute():
        raise StartupError("Ray deletes a job's folder when it ends, so give the output an absolute path")
    try:
        if target.exists() and target.samefile(source):
            raise StartupError("the input and the output are the same file")
        with source.open("rb") as file, closing(Results(target, lines := read_lines(file))) as results:
            _run(file, lines, results, settings)
    except OSError as error:
        name = error.filename or "a file of the batch"
        raise WarmslotError(f"cannot use {name}: {error.strerror or error}") from error
    if not results.is_resumed:
        raise WarmslotError("stopped before any line was run")
    if left := len(lines) - len(results.done):
        raise WarmslotError(f"stopped with {left} of {len(lines)} lines left; the same command goes on from there")
    log.info("%s has the results of all %d lines, of which %d failed", target, len(lines), results.failures)


def _run(file: BinaryIO, lines: list[Line], results: Results, settings: Settings) -> None:
    def resume(context_tokens: int = 0, device: str = "") -> list[Line]:
        results.resume(context_tokens, device)
        for line in lines:
            if line.fault:
                results.add_fault(line)
        return sorted((line for line in lines if line.id not in results.done), key=attrgetter("order"))

    async def needs_server(model: "Model") -> bool:
        results.require_same_maker(await asyncio.to_thread(describe, model, settings), settings.status.aliases)
        if results.cut_replies or any(not line.fault and line.id not in results.done for line in lines):
            return True
        resume()
        return False

    async def use(server: "HttpServer") -> None:
        runtime = server.models.apps[0].runtime
        pending = resume(runtime.limits.context_tokens, runtime.settings.hardware.device)
        await _send_all(file, pending, results, socket_path, runtime)

    with tempfile.TemporaryDirectory(prefix="warmslot-", dir="/tmp") as folder:  # a socket's path must be short
        socket_path = f"{folder}/http.sock"
        http = replace(settings.http, hosts=(socket_path,), api_keys=(), api_prefix="", drain_timeout_s=0, front_ends=1)
        serve(replace(settings, http=http, router=RouterSettings()), use, needs_server)


async def _send_all(
    file: BinaryIO, pending: Sequence[Line], results: Results, socket_path: str, runtime: "Runtime"
) -> None:
    async def send(line: Line) -> None:
        try:
            request = request_at(file, line)
            body = {name: value for name, value in request.body.items() if name not in ("stream", "stream_options")}
            data = msgspec.json.encode(body)
        except RecursionError as error:  # the stack is deeper here than where the line was first read
            results.add_fault(line._replace(fault=str(error)))
            progress.update()
            return
        while True:
            try:
                async with session.post(request.url, data=data) as response:
                    status, answer = response.status, await response.read()
            except aiohttp.ClientError as error:
                raise WarmslotError(f"lost the batch's server: {error}; the same command goes on from there") from None
            if status != 429:
                break
            await asyncio.sleep(1)
        if status == 503:
            raise WarmslotError(msgspec.json.decode(answer)["error"]["message"])
        results.add(line, status, answer)
        progress.update()

    async def await_one() -> None:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            tasks.remove(task)
            task.result()

    tasks: set[asyncio.Task[None]] = set()
    connector, done = aiohttp.UnixConnector(socket_path, limit=0, force_close=True), len(results.done)
    async with aiohttp.ClientSession("http://batch", connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        with Progress(desc="Running", total=done + len(pending), initial=done, unit=" lines") as progress:
            try:
                for line in pending:
                    while len(tasks) >= REQUESTS_PER_SLOT * runtime.slot_count:
                        await await_one()
                    tasks.add(asyncio.create_task(send(line)))
                while tasks:
                    await await_one()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
