"""Reads an array or a tensor as (dtype, shape, bytes), whatever its strides or byte order."""

import sys
from array import array
from typing import Any, NamedTuple

from keyengine.errors import RequestError

_TYPECODE_KINDS = dict.fromkeys("bhilq", "int") | dict.fromkeys("BHILQ", "uint")
_TYPECODE_KINDS |= dict.fromkeys("fd", "float")


class ArrayData(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview  # row-major and little-endian


def read_array(source: Any, field: str) -> ArrayData:
    # A library that is not imported cannot have made `source`, so none is imported here.
    torch = sys.modules.get("torch")
    numpy = sys.modules.get("numpy")
    if torch is not None and isinstance(source, torch.Tensor):
        return _read_tensor(source, torch, field)
    if numpy is not None and isinstance(source, numpy.ndarray):
        return _read_ndarray(source, numpy, field)
    if isinstance(source, array) and source.typecode in _TYPECODE_KINDS:
        copy = source[:]
        if sys.byteorder == "big":
            copy.byteswap()
        dtype = f"{_TYPECODE_KINDS[copy.typecode]}{8 * copy.itemsize}"
        return ArrayData(dtype, (len(copy),), memoryview(copy.tobytes()))
    raise RequestError(
        f"{field} is of type {type(source).__name__}; pass a NumPy array or a torch tensor"
    )


def _read_ndarray(source: Any, numpy: Any, field: str) -> ArrayData:
    dtype = source.dtype
    # ml_dtypes gives NumPy the narrow floats under the names that torch uses.
    is_narrow_float = dtype.name.startswith(("bfloat", "float8"))
    # The padding bytes of a long double are undefined.
    is_plain = dtype.kind in "biufc" and dtype.char not in "gG"
    if not (is_plain or is_narrow_float) or isinstance(source, numpy.ma.MaskedArray):
        raise RequestError(
            f"{field} is a {type(source).__name__} of dtype {dtype}; pass a plain numeric array"
        )
    flat = numpy.ascontiguousarray(source, dtype=dtype.newbyteorder("<")).reshape(-1)
    return ArrayData(dtype.name, source.shape, memoryview(flat.view(numpy.uint8)))


def _read_tensor(source: Any, torch: Any, field: str) -> ArrayData:
    if source.is_quantized or source.is_meta or source.is_nested or source.layout != torch.strided:
        raise RequestError(f"{field} is not a dense tensor with data; convert it to one")
    if sys.byteorder == "big":
        raise RequestError(f"{field} is a tensor on a big-endian host; pass a NumPy array")
    dtype = str(source.dtype).removeprefix("torch.")
    shape = tuple(source.shape)
    if not source.numel():
        return ArrayData(dtype, shape, memoryview(b""))
    dense = source.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Viewing as bytes reads bfloat16 and float8 exactly, which NumPy has no types for.
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    data = raw.numpy() if "numpy" in sys.modules else bytes(raw.tolist())
    return ArrayData(dtype, shape, memoryview(data))
