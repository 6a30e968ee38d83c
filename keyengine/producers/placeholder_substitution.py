"""The compatibility producer: LMCache's way of putting media into the tokens themselves.

It serves schemas 0 and 1 during a migration. docs/adr/0005-end-of-substitution.md says until when.
"""

import operator
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from heapq import heappop, heappush
from typing import Any

from keyengine.errors import RequestError, quote
from keyengine.request import Request
from keyengine.request.extra_key import ExtraKey
from keyengine.request.identity import Media
from keyengine.request.tokens import TOKEN_BYTES

_WORDS_PER_BLOCK = 8
_CLEAR_TOP_BIT = bytes(byte & 0x7F for byte in range(256))
_HEX_NUMBER = re.compile(r"(?:0[xX])?([0-9a-fA-F]+)")
_LONGEST_CACHED_SPAN = 1 << 16


class _SubstitutionError(RequestError, ValueError):
    """Also a ValueError, which is what callers of LMCache's functions catch."""


class PlaceholderSubstitution:
    name = "placeholder_substitution"
    covers = ()  # nothing under schema 2, where media needs mm_hash

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        return []

    @staticmethod
    def rewrite(request: Request, schema: int) -> bytes:
        """The packed tokens that LMCache hashed. Where spans overlap, the later item wins."""
        return substitute(request.packed_tokens, request.mm, schema)


def substitute(packed: bytes, media: Sequence[Media], schema: int, since: int = 0) -> bytes:
    """`packed`, which holds the tokens from position `since` on, with `media` written over it."""
    if not media:
        return packed
    fill = _fill_16_bit if schema == 0 else _fill_31_bit
    spans = [(item.offset - since, item.end - since) for item in media]
    words = bytearray(packed)
    for index, start, end in _visible(spans, len(packed) // TOKEN_BYTES):
        item = media[index]
        identifier = item.legacy_identifier or item.identifier
        skipped = since + start - item.offset
        words[start * TOKEN_BYTES : end * TOKEN_BYTES] = fill(identifier, end - start, skipped)
    return bytes(words)


def _visible(spans: Sequence[tuple[int, int]], count: int) -> Iterator[tuple[int, int, int]]:
    """(index, start, end) for each part of a span within [0, count) that no later span covers."""
    waiting = sorted([(start, index) for index, (start, _) in enumerate(spans)], reverse=True)
    waiting.insert(0, (count, -1))
    begun: list[tuple[int, int]] = []  # a heap of (-index, end), so the latest span is on top
    at = 0
    while at < count:
        next_start, index = waiting[-1]
        if next_start <= at:
            waiting.pop()
            _, end = spans[index]
            heappush(begun, (-index, end))
        elif not begun:
            at = next_start
        else:
            negated, end = begun[0]
            if end <= at:
                heappop(begun)
            else:
                until = min(end, next_start, count)
                yield -negated, at, until
                at = until


def mm_hash_to_token_values(identifier: str, length: int) -> tuple[int, ...]:
    """The 31-bit values that LMCache 0.5.5 and later put in a span of `length` placeholders."""
    count = _position("length", length)
    return struct.unpack(f"<{count}I", _fill_31_bit(_text(identifier), count))


def apply_mm_hashes_to_token_ids(
    token_ids: Any, mm_hashes: Sequence[str], mm_positions: Sequence[Any]
) -> Any:
    """Overwrite each span of the torch tensor `token_ids` in place, and return the tensor.

    Unlike LMCache, this refuses a hash without a position: that would drop an image silently.
    """
    import torch

    if not isinstance(token_ids, torch.Tensor):
        raise _SubstitutionError(f"token_ids is {quote(token_ids)}; pass a torch tensor")
    try:
        identifiers = list(mm_hashes)
        places = [(span.offset, span.length) for span in mm_positions]
    except (AttributeError, OverflowError, SystemError, TypeError, ValueError):
        raise _SubstitutionError(
            "pass mm_hashes as a list of text, and mm_positions as a list of objects with an "
            "offset and a length"
        ) from None
    if len(identifiers) != len(places):
        raise _SubstitutionError(
            f"mm_hashes has {len(identifiers)} items and mm_positions {len(places)}; "
            "pass one position for each hash"
        )
    if token_ids.dim() != 1 or token_ids.dtype not in (torch.int32, torch.int64, torch.uint32):
        raise _SubstitutionError(
            f"token_ids has shape {tuple(token_ids.shape)} and dtype {token_ids.dtype}; pass one "
            "dimension of int32 or int64"
        )
    spans = []
    for offset, length in places:
        start = _position("an offset in mm_positions", offset)
        spans.append((start, start + _position("a length in mm_positions", length)))
    for index, start, end in _visible(spans, len(token_ids)):
        offset, _ = spans[index]
        words = bytearray(_fill_31_bit(_text(identifiers[index]), end - start, start - offset))
        token_ids[start:end] = torch.frombuffer(words, dtype=torch.int32)
    return token_ids


def _position(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except (TypeError, RuntimeError):
        raise _SubstitutionError(f"{name} is {quote(value)}; pass an integer") from None
    if not 0 <= number <= sys.maxsize:
        raise _SubstitutionError(f"{name} is {quote(number)}; it must be non-negative, and 64-bit")
    return number


def _text(identifier: object) -> str:
    try:
        return str(identifier).encode().decode()
    except ValueError:
        raise _SubstitutionError(f"{quote(identifier)} is no media hash; pass its text") from None


def _fill_16_bit(identifier: str, length: int, skipped: int) -> bytes:
    trimmed = identifier.strip()
    number = _HEX_NUMBER.fullmatch(trimmed)
    digits = number[1][-4:] if number else sha256(trimmed.encode()).hexdigest()[:4]
    return int(digits, 16).to_bytes(TOKEN_BYTES, "little") * length


def _fill_31_bit(identifier: str, length: int, skipped: int = 0) -> bytes:
    """The `length` values of a span that follow its first `skipped`."""
    derive = _derive_cached if length <= _LONGEST_CACHED_SPAN else _derive
    return derive(identifier, length, skipped)


def _derive(identifier: str, length: int, skipped: int) -> bytes:
    seed = sha256(identifier.encode()).digest()
    blocks = range(skipped // _WORDS_PER_BLOCK, -(-(skipped + length) // _WORDS_PER_BLOCK))
    stream = b"".join([sha256(seed + block.to_bytes(8)).digest() for block in blocks])
    stream = stream[skipped % _WORDS_PER_BLOCK * TOKEN_BYTES :]
    # Byte planes turn big-endian words around and clear their top bits with no loop over tokens.
    size = length * TOKEN_BYTES
    words = bytearray(size)
    for plane in range(3):
        words[plane::4] = stream[3 - plane : size : 4]
    words[3::4] = stream[0:size:4].translate(_CLEAR_TOP_BIT)
    return bytes(words)


# Each turn of a chat has the media of the turns before.
_derive_cached = lru_cache(maxsize=128)(_derive)
