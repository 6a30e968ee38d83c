"""CPython's `hash()` as a 64-bit build of 3.11 to 3.13 computes it, whatever runs this code.

LMCache's default algorithm is `hash()`, so its stored names depend on it.
"""

from collections.abc import Callable
from typing import Any

_MASK = 2**64 - 1
_INT_MODULUS = 2**61 - 1
_PRIME_1 = 11400714785074694791
_PRIME_2 = 14029467366897019727
_PRIME_5 = 2870177450012600261


def _rotate(word: int, by: int) -> int:
    return (word << by | word >> 64 - by) & _MASK


def _signed(word: int) -> int:
    return word - 2**64 if word >> 63 else word


def portable_hash(value: Any) -> int:
    """`hash()` of an int, or of nested tuples of ints."""
    if isinstance(value, int):
        reduced = abs(value) % _INT_MODULUS * (-1 if value < 0 else 1)
        return -2 if reduced == -1 else reduced
    state = _PRIME_5
    for item in value:
        state = _rotate(state + portable_hash(item) * _PRIME_2 & _MASK, 31) * _PRIME_1 & _MASK
    state = state + (len(value) ^ _PRIME_5 ^ 3527539) & _MASK
    return 1546275796 if state == _MASK else _signed(state)


# No seed enters the hash of ints and tuples, so the interpreter's own is used where it agrees.
_PROBE = (-(2**63), (0, 1, 2**32 - 1), (), -1, 2**64 - 1)
tuple_hash: Callable[[Any], int] = hash if hash(_PROBE) == portable_hash(_PROBE) else portable_hash


def text_hash(text: str, seed: int) -> int:
    """`hash()` of non-empty ASCII text under PYTHONHASHSEED=`seed`: SipHash-1-3."""
    secret = bytearray(16)
    generator = seed
    for index in range(16 if seed else 0):
        generator = (generator * 214013 + 2531011) % 2**32
        secret[index] = generator >> 16 & 0xFF
    halves = [int.from_bytes(secret[at : at + 8], "little") for at in (0, 8)]
    constant = b"somepseudorandomlygeneratedbytes"
    v = [halves[i % 2] ^ int.from_bytes(constant[8 * i : 8 * i + 8]) for i in range(4)]

    data = text.encode("ascii")
    padded = data + bytes(7 - len(data) % 8) + bytes([len(data) & 0xFF])
    for at in range(0, len(padded), 8):
        word = int.from_bytes(padded[at : at + 8], "little")
        v[3] ^= word
        _sip_round(v)
        v[0] ^= word
    v[2] ^= 0xFF
    for _ in range(3):
        _sip_round(v)
    result = _signed(v[0] ^ v[1] ^ v[2] ^ v[3])
    return -2 if result == -1 else result


def _sip_round(v: list[int]) -> None:
    for total, other, by, swaps_halves in (
        (0, 1, 13, True),
        (2, 3, 16, False),
        (0, 3, 21, False),
        (2, 1, 17, True),
    ):
        v[total] = v[total] + v[other] & _MASK
        v[other] = _rotate(v[other], by) ^ v[total]
        if swaps_halves:
            v[total] = _rotate(v[total], 32)
