"""Token ids in the one form that is hashed: uint32 little-endian, packed."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from keyengine.errors import RequestError, quote
from keyengine.kernel import PACKS_IN_C, native
from keyengine.request.limits import MAX_TOKEN_ID, MAX_TOKENS, check_token_count, is_integer

Packed: TypeAlias = bytes | bytearray
if TYPE_CHECKING:
    TokenView: TypeAlias = memoryview[int]
else:
    TokenView = memoryview  # it takes no parameter at run time before Python 3.14

TOKEN_BYTES = 4
_INTEGER_CODES = frozenset("bBhHiIlLqQnN")
_BIG_ENDIAN_HOST = sys.byteorder == "big"
_ACCEPTED = "pass a list, a tuple, or a one-dimensional integer array or tensor"


def pack(tokens: Any) -> bytes:
    """Copy `tokens` into packed form, or say which id is not valid."""
    packed = None
    if isinstance(tokens, (list, tuple)):
        if len(tokens) > MAX_TOKENS:
            check_token_count(len(tokens))
        if PACKS_IN_C:
            packed = native.pack_ints(tokens)
        return _pack_checked(tokens) if packed is None else packed
    if PACKS_IN_C and type(tokens) is array and tokens.typecode in _INTEGER_CODES:
        check_token_count(len(tokens))
        packed = native.pack_buffer(tokens, tokens.typecode.islower(), _BIG_ENDIAN_HOST)
    if packed is not None:
        return packed
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tokens, torch.Tensor):
        return _pack_tensor(tokens)
    if isinstance(tokens, range):
        return pack(list(tokens[: MAX_TOKENS + 1]))
    return _pack_buffer(tokens)


def copy_packed(packed: object) -> bytes:
    """Copy tokens that are packed already, or refuse what is not."""
    if not isinstance(packed, bytes | bytearray | memoryview):
        raise RequestError(f"packed tokens are of type {type(packed).__name__}; pass bytes")
    if isinstance(packed, memoryview):
        packed = _copy_view(packed)
    if len(packed) % TOKEN_BYTES:
        raise RequestError(f"packed tokens have {len(packed)} bytes; pass 4 for each id")
    check_token_count(len(packed) // TOKEN_BYTES)
    return bytes(packed)


def unpack(packed: bytes | memoryview) -> TokenView:
    """A read-only view of packed tokens as ints."""
    if _BIG_ENDIAN_HOST:
        swapped = array("I", bytes(packed))
        swapped.byteswap()
        packed = swapped.tobytes()
    return memoryview(packed).cast("I")


def find(packed: Packed, needle: bytes, start: int, end: int) -> int | None:
    """The first position in [start, end) at which the packed tokens `needle` stand whole."""
    if PACKS_IN_C:
        return native.find_tokens(packed, needle, start, end)
    at = packed.find(needle, start * TOKEN_BYTES, end * TOKEN_BYTES)
    while at > 0 and at % TOKEN_BYTES:
        at = packed.find(needle, at + 1, end * TOKEN_BYTES)
    return None if at < 0 else at // TOKEN_BYTES


def _copy_view(view: memoryview) -> bytes:
    try:
        width = view.itemsize
    except ValueError:
        raise RequestError("packed tokens are a released memoryview; pass bytes") from None
    if width == 1:
        return view.tobytes()
    if width != TOKEN_BYTES:
        raise RequestError(
            f"packed tokens have items of {width} bytes; pass 4 for each id, or use Request(tokens)"
        )
    if view.ndim != 1 and view.format in ("i", "I"):
        return _pack_buffer(array(view.format, view.tobytes()))
    return _pack_buffer(view)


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
        if not is_integer(token):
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
    if tensor.is_nested:
        raise RequestError("tokens is a nested tensor; pass one of its rows")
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


def _is_raw(view: memoryview) -> bool:
    """Bytes say nothing of the ids' width, unless an array declares that each is an id."""
    if view.itemsize != 1:
        return False
    owner = view.obj
    while isinstance(owner, memoryview):
        owner = owner.obj
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(owner, numpy.ndarray):
        return not (owner.itemsize == 1 and owner.dtype.kind in "iub")
    return not (isinstance(owner, array) and owner.itemsize == 1)


def _pack_buffer(tokens: Any) -> bytes:
    masked = sys.modules.get("numpy.ma")
    try:
        if masked and masked.isMaskedArray(tokens):
            raise TypeError  # its buffer ignores its mask
        view = memoryview(tokens)
    except (TypeError, ValueError, BufferError):
        raise RequestError(f"tokens is of type {type(tokens).__name__}; {_ACCEPTED}") from None
    with view:
        if _is_raw(view):
            raise RequestError(
                f"tokens is of type {type(tokens).__name__} and holds raw bytes, which do not say "
                f"how wide an id is; {_ACCEPTED}, or use Request.from_packed"
            )
        _check_shape(view.shape or ())
        order = view.format[:-1]
        code = view.format[-1:]
        if order not in ("", "@", "=", "<", ">", "!") or code not in _INTEGER_CODES:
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
