"""The `warmslot` command. Each branch imports what it needs, so that help and bad flags are answered at once."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from warmslot.errors import ERROR_PREFIX, StartupError, WarmslotError
from warmslot.logs import LOG_FILE_VARIABLE, start_logging
from warmslot.version import VERSION

if TYPE_CHECKING:
    from warmslot.settings import Settings

_HELP_FLAGS = {"-h", "--help", "--usage"}
_USAGE = """usage: warmslot [COMMAND] [FLAG ...]

  serve      serve models, with llama-server's flags and routes; flags without a command mean this
  batch      run a file of requests, in the format of OpenAI's Batch API
  cache      list or clear what a --kv-disk-dir holds
  doctor     check the hardware, the kernels or a whole server
  bench      measure the speed of a llama-server-compatible URL
  --version  print the version

`warmslot COMMAND --help` lists a command's flags."""
_BATCH_USAGE = """usage: warmslot batch IN.jsonl OUT.jsonl [FLAG ...]

Runs each line of IN, and adds its result to OUT. Run it again to go on after a stop.
The flags are those of `warmslot serve`."""


def main() -> int:
    try:
        _dispatch(sys.argv[1:])
    except WarmslotError as error:
        print(line := ERROR_PREFIX + " ".join(str(error).splitlines()), file=sys.stderr)
        if log_file := os.environ.get(LOG_FILE_VARIABLE):
            with suppress(OSError), Path(log_file).open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(line, file=file)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _dispatch(arguments: Sequence[str]) -> None:
    match arguments:
        case ["--version"] | ["serve", "--version"]:
            print("warmslot", VERSION)
        case ["serve", *flags]:
            _serve(flags)
        case ["batch", *flags]:
            _batch(flags)
        case ["doctor", *flags]:
            from warmslot.doctor.command import doctor

            doctor(flags)
        case ["bench", *flags]:
            from warmslot.bench.command import bench

            bench(flags)
        case ["cache", *flags]:
            from warmslot.cache_command import cache

            cache(flags)
        case [command, *_] if command not in _HELP_FLAGS:
            if not command.startswith("-"):
                raise StartupError(f"unknown command {command!r}; expected serve, batch, cache, doctor or bench")
            _serve(arguments)
        case [] if any(name.startswith("LLAMA_ARG_") for name in os.environ):  # as in a container
            _serve(arguments)
        case _:
            print(_USAGE)


def _serve(flags: Sequence[str]) -> None:
    from warmslot.flags.usage import serve_help

    if _HELP_FLAGS.intersection(flags):
        print(serve_help())
        return
    if "--list-devices" in flags:
        from warmslot.loading.device_list import describe_devices

        print(describe_devices())
        return
    settings = _settings(flags, environment := dict(os.environ))

    from warmslot.flags.presets import read_listings
    from warmslot.serve import serve

    serve(
        settings,
        read_listings=partial(read_listings, settings, flags, environment) if settings.router.is_router else None,
    )


def _batch(arguments: Sequence[str]) -> None:
    if _HELP_FLAGS.intersection(arguments):
        print(_BATCH_USAGE)
        return
    if len(paths := arguments[:2]) < 2 or any(path.startswith("-") for path in paths):
        raise StartupError("expected the input and the output first, as in: warmslot batch in.jsonl out.jsonl -m MODEL")
    # A batch opens no port, so an empty variable for keys is not an error.
    settings = _settings(arguments[2:], {name: value for name, value in os.environ.items() if value})

    from warmslot.batch.command import batch

    batch(Path(paths[0]), Path(paths[1]), settings)


def _settings(flags: Sequence[str], environment: Mapping[str, str]) -> "Settings":
    from warmslot.flags.parsing import parse_flags

    settings, notes = parse_flags(flags, environment)
    os.environ[LOG_FILE_VARIABLE] = settings.log_file
    try:
        log = start_logging(settings.verbose)
    except OSError as error:
        raise StartupError(f"--log-file: cannot write {settings.log_file!r}: {error.strerror}") from None
    for note in notes:
        log.warning("%s", note)
    return settings
