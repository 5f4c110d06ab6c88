"""Decoding of request bodies."""

from typing import TypeVar

import msgspec

from warmslot.api.sampling import invalid_field
from warmslot.errors import InvalidRequestError

MAX_JSON_MARKS = 2**21

Body = TypeVar("Body")


def decode_body(data: bytes | bytearray, body_type: type[Body]) -> Body:
    # The decoder holds the GIL, for seconds if a body is millions of empty arrays.
    if len(data) > MAX_JSON_MARKS and (marks := sum(map(data.count, (b",", b"[", b"{")))) > MAX_JSON_MARKS:
        raise InvalidRequestError(f"the body has {marks} commas and opening brackets; the limit is {MAX_JSON_MARKS}")
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=body_type)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body is not UTF-8: {error.reason} at byte {error.start}") from None
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequestError("the body's JSON is nested too deeply") from None
