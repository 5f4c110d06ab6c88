"""Decodes JSON, in this process or in a child. The child runs this file, which therefore imports none of ours."""

import codecs
import gc
import pickle
import re
import subprocess
import sys
from typing import Any

import msgspec

MAX_JSON_VALUES = 2**21  # counted by commas and opening brackets
SMALL_BYTES = 2**21  # a body up to this size is decoded without a look at its cost
MAX_IN_PROCESS_COST = 2**25

# Costs estimate msgspec's time. The unit is one byte of ASCII without escapes, such as a photo in base64.
_TEXT_BYTE_COST = 6  # text with escapes or other characters is converted, not just copied
_VALUE_COST = 128
_LONG_DIGITS, _LONG_DIGITS_COST = b"0" * 16, 4096  # converting a long number takes far more than linear time
_BYTE_CLASSES = bytes.maketrans(b"[{123456789", b",,000000000")
_SLICE_BYTES = 2**18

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
    """Decodes a request body. Raises msgspec's ValidationError, or else a ValueError that is fit for the client.

    msgspec holds the GIL throughout a call. So a large body that is costly, or that needs mending, goes to a child.
    """
    if len(data) <= SMALL_BYTES:
        return _read_here(data, value_type)
    try:
        if _is_cheap(data):
            return msgspec.json.decode(memoryview(data)[3 * data.startswith(codecs.BOM_UTF8) :], type=value_type)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass  # the child mends the body, or says what is wrong with it
    return _read_in_child(data, value_type)


def _is_cheap(data: bytes | bytearray) -> bool:
    """Adds up the body's costs in slices, between which other threads run. It also checks all of the UTF-8."""
    bytes_cost, values_cost, utf8 = 0, 0, codecs.getincrementaldecoder("utf-8")()
    for start in range(0, len(data), _SLICE_BYTES):
        utf8.decode(piece := data[start : start + _SLICE_BYTES])  # msgspec does not check the fields that it skips
        bytes_cost += len(piece) * (1 if piece.isascii() and b"\\" not in piece else _TEXT_BYTE_COST)
        classes = piece.translate(_BYTE_CLASSES)
        values_cost += _VALUE_COST * classes.count(b",") + _LONG_DIGITS_COST * classes.count(_LONG_DIGITS)
        if max(bytes_cost, values_cost) > MAX_IN_PROCESS_COST:  # not their sum, as commas in text count in both
            return False
    return True


def _read_here(data: bytes | bytearray, value_type: Any = Any) -> Any:
    if len(data) > MAX_JSON_VALUES and (values := sum(map(data.count, (b",", b"[", b"{")))) > MAX_JSON_VALUES:
        raise ValueError(f"the body has {values} commas and opening brackets; the limit is {MAX_JSON_VALUES}")
    try:
        return decode(data.decode("utf-8-sig", "surrogatepass"), value_type)
    except msgspec.ValidationError:
        raise
    except UnicodeDecodeError as error:
        raise ValueError(f"the body is not UTF-8: {error.reason} at byte {error.start}") from None
    except msgspec.DecodeError as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None


def _read_in_child(data: bytes | bytearray, value_type: Any) -> Any:
    """Unpickles the child's result from a pipe, which releases the GIL every 64 KiB."""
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
        answer = pickle.dumps(_read_here(sys.stdin.buffer.read()))
    except (ValueError, RecursionError) as error:
        answer = pickle.dumps(error)
    sys.stdout.buffer.write(answer)


if __name__ == "__main__":
    _answer_parent()
