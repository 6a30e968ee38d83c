"""The limits of a request, and the checks that name them."""

from numbers import Integral
from typing import SupportsIndex, TypeGuard

from keyengine.errors import LimitError, RequestError, quote

MAX_TOKEN_ID = 2**32 - 1
MAX_TOKENS = 2**24
MAX_MEDIA_ITEMS = 65_536
MAX_TEXT_BYTES = 4096
MAX_POSITION = 2**32 - 1
# Identity that each key of a request has to repeat costs its size times the number of keys.
MAX_REPEATED_BYTES = 64 << 20
SEGMENT_KIB = 16  # more, for each segment
LEGACY_KEY_KIB = 1
LEAST_REPEAT_BYTES = 512  # building a short record takes as long as hashing this much


def check_text(field: str, value: object, *, allow_empty: bool = False) -> str:
    """Return `value` if it is valid text. It may be a salt, so no message quotes it."""
    if type(value) is str and 0 < len(value) <= MAX_TEXT_BYTES and value.isascii():
        return value
    if not isinstance(value, str):
        raise RequestError(f"{field} is of type {type(value).__name__}; pass text")
    if not value and not allow_empty:
        raise RequestError(f"{field} is empty; pass text that identifies it")
    try:
        too_long = len(value) > MAX_TEXT_BYTES or len(value.encode()) > MAX_TEXT_BYTES
    except UnicodeEncodeError:
        raise RequestError(f"{field} holds a lone surrogate; pass valid Unicode") from None
    if too_long:
        raise LimitError(
            f"{field} has {len(value):,} characters, past the limit of 4 KiB ({MAX_TEXT_BYTES} "
            "bytes) of UTF-8; pass a digest of it"
        )
    return value


def is_integer(value: object) -> TypeGuard[SupportsIndex]:
    """NumPy calls its durations integers too, but they can be no index."""
    is_index = hasattr(value, "__index__") and not isinstance(value, bool)
    return is_index and isinstance(value, Integral)


def check_position(field: str, value: object, *, least: int = 0, most: int = MAX_POSITION) -> int:
    """Return `value` as a plain int if it can be an offset or a length."""
    if type(value) is not int:
        if not is_integer(value):
            raise RequestError(f"{field} is {quote(value)}; pass an integer")
        value = int(value)
    if not least <= value <= most:
        raise RequestError(f"{field} is {quote(value)}; pass an integer from {least} to {most}")
    return value


def check_token_count(count: int) -> None:
    if count > MAX_TOKENS:
        raise LimitError(
            f"tokens has {count:,} ids, past the limit of {MAX_TOKENS:,} (2^24) a request"
        )


def check_media_count(count: int) -> None:
    if count > MAX_MEDIA_ITEMS:
        raise LimitError(f"mm has {count:,} items, past the limit of {MAX_MEDIA_ITEMS:,} a request")


def check_repeated_bytes(repeated: int, key_count: int, kib_a_key: int, what: str) -> None:
    if repeated > MAX_REPEATED_BYTES + (kib_a_key << 10) * key_count:
        raise LimitError(
            f"the request's {what} would repeat {repeated:,} bytes in {key_count:,} keys, past the "
            f"limit of 64 MiB, and {kib_a_key} KiB more for each; pass fewer, or a digest of them"
        )
