"""Token ids in the one form that is hashed: uint32 little-endian, packed."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from keyengine.errors import RequestError, quote
from keyengine.kernel import PACKS_IN_C, native
from keyengine.request.limits import MAX_TOKEN_ID, MAX_TOKENS, check_token_count

TOKEN_BYTES = 4
_BIG_ENDIAN_HOST = sys.byteorder == "big"
_ACCEPTED = "pass a list, a tuple, or a one-dimensional integer array or tensor"


def pack(tokens: Any) -> bytes:
    """Copy `tokens` into packed form, or say which id is not valid."""
    if isinstance(tokens, (list, tuple)):
        check_token_count(len(tokens))
        packed = native.pack_ints(tokens) if PACKS_IN_C else None
        return _pack_checked(tokens) if packed is None else packed
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tokens, torch.Tensor):
        return _pack_tensor(tokens)
    if isinstance(tokens, range):
        return pack(list(tokens[: MAX_TOKENS + 1]))
    return _pack_buffer(tokens)


def unpack(packed: bytes) -> "memoryview[int]":
    """A read-only view of packed tokens as ints."""
    if _BIG_ENDIAN_HOST:
        swapped = array("I", packed)
        swapped.byteswap()
        packed = swapped.tobytes()
    return memoryview(packed).cast("I")


def find(packed: bytes | bytearray, needle: bytes, start: int, end: int) -> int | None:
    """The first position in [start, end) at which the packed tokens `needle` stand whole."""
    at = packed.find(needle, start * TOKEN_BYTES, end * TOKEN_BYTES)
    while at > 0 and at % TOKEN_BYTES:
        at = packed.find(needle, at + 1, end * TOKEN_BYTES)
    return None if at < 0 else at // TOKEN_BYTES


def _pack_checked(tokens: Sequence[Any]) -> bytes:
    if not set(map(type, tokens)) <= {int}:
        _refuse_first_invalid(tokens)
    try:
        words = array("I", tokens)
    except OverflowError:
        _refuse_first_invalid(tokens)
        raise
    if _BIG_ENDIAN_HOST:
        words.byteswap()
    return words.tobytes()


def _refuse_first_invalid(tokens: Iterable[Any]) -> None:
    for position, token in enumerate(tokens):
        if isinstance(token, bool) or not isinstance(token, Integral):
            shown = "text" if isinstance(token, str) else quote(token)
            raise RequestError(
                f"tokens[{position}] is {shown} ({type(token).__name__}); "
                "pass one flat sequence of integer ids"
            )
        if not 0 <= int(token) <= MAX_TOKEN_ID:
            raise RequestError(
                f"tokens[{position}] is {quote(int(token))}; ids run from 0 to {MAX_TOKEN_ID} "
                "(2^32-1), so map padding and placeholder values back to real ids"
            )


def _check_shape(shape: Sequence[int]) -> None:
    if len(shape) != 1:
        raise RequestError(
            f"tokens has shape {tuple(shape)}; pass one dimension, such as one row of a batch"
        )
    check_token_count(shape[0])


def _wrong_dtype(dtype: object) -> RequestError:
    return RequestError(f"tokens has dtype {dtype}; pass integer ids")


def _pack_tensor(tensor: Any) -> bytes:
    _check_shape(tensor.shape)
    if not str(tensor.dtype).startswith(("torch.int", "torch.uint")):
        raise _wrong_dtype(tensor.dtype)
    try:
        on_host = tensor.cpu().resolve_neg()
        # Without NumPy a tensor offers no buffer.
        readable = on_host.numpy() if "numpy" in sys.modules else on_host.tolist()
    except (RuntimeError, TypeError) as error:
        raise RequestError(f"tokens cannot be read ({error}); pass a dense tensor") from error
    return pack(readable)


def _pack_buffer(tokens: Any) -> bytes:
    # Raw bytes say nothing of their width, and a masked array's buffer ignores its mask.
    raw = tokens.obj if isinstance(tokens, memoryview) and tokens.format == "B" else tokens
    masked = sys.modules.get("numpy.ma")
    try:
        if isinstance(raw, (bytes, bytearray)) or (masked and masked.isMaskedArray(tokens)):
            raise TypeError
        view = memoryview(tokens)
    except (TypeError, ValueError):
        raise RequestError(f"tokens is of type {type(tokens).__name__}; {_ACCEPTED}") from None
    with view:
        _check_shape(view.shape or ())
        order = view.format[:-1]
        code = view.format[-1:]
        if order not in ("", "@", "=", "<", ">", "!") or code not in "bBhHiIlLqQnN":
            raise _wrong_dtype(getattr(tokens, "dtype", repr(view.format)))
        is_signed = code.islower()
        big_endian = order in (">", "!") or (_BIG_ENDIAN_HOST and order != "<")
        packed = native.pack_buffer(view, is_signed, big_endian) if PACKS_IN_C else None
        if packed is not None:
            return packed
        width_code = {1: "B", 2: "H", 4: "I", 8: "Q"}[view.itemsize]
        values = array(width_code.lower() if is_signed else width_code, view.tobytes())
    if big_endian != _BIG_ENDIAN_HOST:
        values.byteswap()
    return _pack_checked(values.tolist())
