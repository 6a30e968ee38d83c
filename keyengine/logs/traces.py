"""Public traces, which give an id for each block of a prompt in place of its tokens.

Each id stands for a block of tokens of its own. Mooncake's and Qwen-Bailian's have a request on
each line; kv-cache-tester's have a conversation, with its requests inside.
"""

from collections.abc import Collection
from typing import Any

from keyengine.errors import LogError
from keyengine.logs.fields import read_list
from keyengine.logs.requests import read_identity
from keyengine.request import Request
from keyengine.request.limits import check_position, check_token_count
from keyengine.request.tokens import TOKEN_BYTES

TRACE_FIELDS = frozenset(
    [
        *("hash_ids", "input_length", "output_length", "block_size"),
        *("chat_id", "parent_chat_id", "type", "turn"),  # Qwen-Bailian's
    ]
)
MOONCAKE_BLOCK_TOKENS = 512
_QWEN_BLOCK_TOKENS = 16
# Above every vocabulary, so a trace's tokens are never placeholders or separators.
_FIRST_TOKEN = 2**31


def trace_request(
    record: dict[str, Any], waived: Collection[str], block_size: int | None
) -> Request:
    for name in ("tokens", "prompt_token_ids"):
        if record.get(name) is not None:
            raise LogError(f"the record has both {name!r} and 'hash_ids'; give one")
    identity = read_identity(record, waived)
    blocks = read_list(record, "hash_ids")
    length = check_position("input_length", record.get("input_length"))
    check_token_count(length)
    size = _block_size(record, block_size)
    needed = -(-length // size)
    if len(blocks) != needed:
        raise LogError(
            f"input_length {length} takes {needed} hash_ids of {size} tokens, and there are "
            f"{len(blocks)}; if the trace's blocks have another size, give --block-size",
            reason="block_size",
        )
    ids = [check_position("a hash id", block, most=_FIRST_TOKEN - 1) for block in blocks]
    words = [(_FIRST_TOKEN + block).to_bytes(TOKEN_BYTES, "little") for block in ids]
    packed = b"".join([word * min(size, length) for word in words])
    return Request.from_packed(packed[: length * TOKEN_BYTES], **identity)


def _block_size(record: dict[str, Any], given: int | None) -> int:
    if record.get("block_size") is not None:
        return check_position("block_size", record["block_size"], least=1)
    return given or (_QWEN_BLOCK_TOKENS if "chat_id" in record else MOONCAKE_BLOCK_TOKENS)
