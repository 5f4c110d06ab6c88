"""Decodes JSON, in this process or in a child. The child runs this file, which therefore imports none of ours."""

import gc
import pickle
import re
import subprocess
import sys
from typing import Any

import msgspec

MAX_JSON_MARKS = 2**21

_HIGH, _LOW = r"[dD][89abAB][0-9a-fA-F]{2}", r"[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rf"\\u(?:{_HIGH}(?!\\u{_LOW})|(?<!\\u{_HIGH}\\u){_LOW})")


def decode(text: str, value_type: Any = Any) -> Any:
    """Decodes as msgspec does, but a lone surrogate becomes U+FFFD.

    JavaScript writes one when it cuts a string in the middle of an emoji.
    """
    try:
        return msgspec.json.decode(text, type=value_type)
    except msgspec.ValidationError:
        raise
    except UnicodeEncodeError:
        return decode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), value_type)
    except msgspec.DecodeError:
        # Escaped backslashes are hidden behind a character that the text cannot hold, so every other begins an escape.
        mended = _LONE_SURROGATE.sub(r"\\ufffd", text.replace(r"\\", "\ud800")).replace("\ud800", r"\\")
        return msgspec.json.decode(mended, type=value_type)


def read(data: bytes | bytearray, value_type: Any = Any) -> Any:
    """Raises msgspec's ValidationError, or else a ValueError that is fit for the client."""
    if len(data) > MAX_JSON_MARKS and (marks := sum(map(data.count, (b",", b"[", b"{")))) > MAX_JSON_MARKS:
        raise ValueError(f"the body has {marks} commas and opening brackets; the limit is {MAX_JSON_MARKS}")
    try:
        return decode(data.decode("utf-8-sig", "surrogatepass"), value_type)
    except msgspec.ValidationError:
        raise
    except UnicodeDecodeError as error:
        raise ValueError(f"the body is not UTF-8: {error.reason} at byte {error.start}") from None
    except msgspec.DecodeError as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None


def read_in_child(data: bytes | bytearray, value_type: Any) -> Any:
    """Like `read`, whose decoder holds the GIL throughout. Unpickling from a pipe lets go of it every 64 KiB."""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, start_new_session=True) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            with child.stdin:
                child.stdin.write(data)
            value = pickle.load(child.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            raise ChildProcessError("the process that decodes a large body died") from error
    if isinstance(value, Exception):
        raise value
    return msgspec.convert(value, value_type, str_keys=True)


def _answer_parent() -> None:
    gc.disable()
    try:
        answer = pickle.dumps(read(sys.stdin.buffer.read()))
    except (ValueError, RecursionError) as error:
        answer = pickle.dumps(error)
    sys.stdout.buffer.write(answer)


if __name__ == "__main__":
    _answer_parent()
