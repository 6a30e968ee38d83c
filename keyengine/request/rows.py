"""The digests of an embedding prompt's rows."""

import hashlib

from keyengine.kernel import SHA256_INDEX, native
from keyengine.request import values
from keyengine.request.arrays import ArrayData

_BLOCK_BYTES = 64


def digest_rows(array: ArrayData, is_token_ids: bytes) -> tuple[bytes | None, ...]:
    """A digest for each row of a two-dimensional array, or None where `is_token_ids` is not 0."""
    positions, hidden_size = array.shape
    head = values.encode(["keyengine/2/row", array.dtype, hidden_size])
    if SHA256_INDEX is not None and len(head) < _BLOCK_BYTES:
        return native.digest_rows(SHA256_INDEX, head, array.data, is_token_ids)
    width = len(array.data) // max(positions, 1)
    after_head = hashlib.sha256(head)
    rows: list[bytes | None] = [None] * positions
    for position, is_token in enumerate(is_token_ids):
        if not is_token:
            row = after_head.copy()
            row.update(array.data[position * width : (position + 1) * width])
            rows[position] = row.digest()
    return tuple(rows)
