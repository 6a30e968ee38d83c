"""The compatibility producer: LMCache's way of putting media into the tokens themselves.

It serves schemas 0 and 1 during a migration. docs/adr/0005-end-of-substitution.md says until when.
"""

import re
import struct
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any

from keyengine.errors import RequestError
from keyengine.request import Request
from keyengine.request.extra_key import ExtraKey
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
        if not request.mm:
            return request.packed_tokens
        packed = bytearray(request.packed_tokens)
        for item in request.mm:
            length = min(item.end, len(packed) // TOKEN_BYTES) - item.offset
            if length > 0:
                identifier = item.legacy_identifier or item.identifier
                derive = _fill_16_bit if schema == 0 else _fill_31_bit
                start = item.offset * TOKEN_BYTES
                packed[start : start + length * TOKEN_BYTES] = derive(identifier, length)
        return bytes(packed)


def mm_hash_to_token_values(identifier: str, length: int) -> tuple[int, ...]:
    """The 31-bit values that LMCache 0.5.5 and later put in a span of `length` placeholders."""
    return struct.unpack(f"<{max(length, 0)}I", _fill_31_bit(str(identifier), length))


def apply_mm_hashes_to_token_ids(
    token_ids: Any, mm_hashes: Sequence[str], mm_positions: Sequence[Any]
) -> Any:
    """Overwrite each span of the torch tensor `token_ids` in place, and return the tensor.

    Unlike LMCache, this refuses a hash without a position: that would drop an image silently.
    """
    import torch

    if len(mm_hashes) != len(mm_positions):
        raise _SubstitutionError(
            f"mm_hashes has {len(mm_hashes)} items and mm_positions {len(mm_positions)}; "
            "pass one position for each hash"
        )
    if token_ids.dim() != 1 or token_ids.dtype not in (torch.int32, torch.int64, torch.uint32):
        raise _SubstitutionError(
            f"token_ids has shape {tuple(token_ids.shape)} and dtype {token_ids.dtype}; pass one "
            "dimension of int32 or int64"
        )
    if any(span.offset < 0 or span.length < 0 for span in mm_positions):
        raise _SubstitutionError("mm_positions holds a negative offset or length")
    for identifier, span in zip(mm_hashes, mm_positions, strict=True):
        length = min(span.length, len(token_ids) - span.offset)
        if length > 0:
            words = bytearray(_fill_31_bit(str(identifier), length))
            token_ids[span.offset : span.offset + length] = torch.frombuffer(
                words, dtype=torch.int32
            )
    return token_ids


def _fill_16_bit(identifier: str, length: int) -> bytes:
    trimmed = identifier.strip()
    number = _HEX_NUMBER.fullmatch(trimmed)
    digits = number[1][-4:] if number else sha256(trimmed.encode()).hexdigest()[:4]
    return int(digits, 16).to_bytes(TOKEN_BYTES, "little") * length


def _fill_31_bit(identifier: str, length: int) -> bytes:
    if length < 0:
        raise _SubstitutionError(f"length is {length}; it must be non-negative")
    derive = _derive_cached if length <= _LONGEST_CACHED_SPAN else _derive
    return derive(identifier, length)


def _derive(identifier: str, length: int) -> bytes:
    seed = sha256(identifier.encode()).digest()
    blocks = range(-(-length // _WORDS_PER_BLOCK))
    stream = b"".join([sha256(seed + block.to_bytes(8)).digest() for block in blocks])
    # Byte planes turn big-endian words around and clear their top bits with no loop over tokens.
    size = length * TOKEN_BYTES
    words = bytearray(size)
    for plane in range(3):
        words[plane::4] = stream[3 - plane : size : 4]
    words[3::4] = stream[0:size:4].translate(_CLEAR_TOP_BIT)
    return bytes(words)


# A tracker substitutes the same items again as its request grows.
_derive_cached = lru_cache(maxsize=128)(_derive)
