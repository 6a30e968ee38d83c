"""The forms in which LMCache's MP clients take tokens and transfers."""

from array import array
from typing import Any


def wire_tokens(packed: bytes) -> bytes:
    """Big-endian, as the server reads them."""
    tokens = array("I", packed)
    tokens.byteswap()
    return tokens.tobytes()


def operation_of(
    tokens: bytes, blocks: list[list[int]], start: int, end: int, skip: int = 0
) -> Any:
    """`blocks` begin at the token `start`, and a load leaves its first `skip` tokens alone."""
    from lmcache.integration.vllm.vllm_multi_process_adapter import LoadStoreOp

    return LoadStoreOp(tokens, blocks, start, end, skip)
