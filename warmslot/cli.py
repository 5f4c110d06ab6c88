"""The `warmslot` command. Each branch imports what it needs, so that help and bad flags are answered at once."""

import os
import signal
import sys
from collections.abc import Sequence

from warmslot.errors import StartupError, WarmslotError
from warmslot.logs import start_logging

ERROR_PREFIX = "warmslot: error: "
_HELP_FLAGS = {"-h", "--help", "--usage"}
_USAGE = """usage: warmslot COMMAND [FLAG ...]

  serve      serve a model, with llama-server's flags and routes
  doctor     check the hardware, the kernels or a whole server
  bench      measure the speed of a llama-server-compatible URL
  --version  print the version

`warmslot COMMAND --help` lists a command's flags."""


def main() -> int:
    try:
        _dispatch(sys.argv[1:])
    except WarmslotError as error:
        print(ERROR_PREFIX + " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _dispatch(arguments: Sequence[str]) -> None:
    match arguments:
        case ["--version"] | ["serve", "--version"]:
            from importlib.metadata import version

            print("warmslot", version("warmslot"))
        case ["serve", *flags]:
            _serve(flags)
        case ["doctor", *flags]:
            from warmslot.doctor.command import doctor

            doctor(flags)
        case ["bench", *flags]:
            from warmslot.bench.command import bench

            bench(flags)
        case [command, *_] if command not in _HELP_FLAGS:
            raise StartupError(f"unknown command {command!r}; expected serve, doctor or bench")
        case _:
            print(_USAGE)


def _serve(flags: Sequence[str]) -> None:
    from warmslot.flags.parsing import parse_flags
    from warmslot.flags.usage import serve_help

    if _HELP_FLAGS.intersection(flags):
        print(serve_help())
        return
    settings, notes = parse_flags(flags, os.environ)
    log = start_logging(settings.verbose)
    for note in notes:
        log.warning("%s", note)

    from warmslot.serve import serve

    serve(settings)
