"""Public traces, which give an id for each block of a prompt in place of its tokens.

Each id stands for a block of tokens of its own. Mooncake's and Qwen-Bailian's have a request on
each line. kv-cache-tester's have a conversation, with its requests inside.
"""

from collections.abc import Collection, Iterator
from hashlib import sha256
from typing import Any

import msgspec

from keyengine.errors import LogError, quote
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
_MOONCAKE_BLOCK_TOKENS = 512
# Above every vocabulary, so a trace's tokens are never placeholders or separators.
_FIRST_TOKEN = 2**31
_TWO_FIRST_TOKENS = _FIRST_TOKEN << 32 | _FIRST_TOKEN


class Trace:
    """One file's requests. Where nothing states its block size, the first that shows it decides."""

    def __init__(self, block_size: int | None) -> None:
        self._stated = block_size
        self._found: int | None = None

    def request(self, record: dict[str, Any], waived: Collection[str]) -> Request:
        for name in ("tokens", "prompt_token_ids"):
            if record.get(name) is not None:
                raise LogError(f"the record has both {name!r} and 'hash_ids'; give one")
        identity = read_identity(record, waived)
        ids = read_list(record, "hash_ids")
        length = check_position("input_length", record.get("input_length"))
        stated = _stated_size(record) or self._stated
        if stated and _lacks_tail(ids, stated, length):
            ids = [*ids, f"tail {_digest(record)}"]
        size = stated or self._implied_size(len(ids), length)
        return Request.from_packed(_tokens(ids, size, length, ""), **identity)

    def _implied_size(self, blocks: int, length: int) -> int:
        if self._found is None and blocks > 1:
            # At most one power of two cuts so many tokens into so many blocks.
            size = 1 << (-(-length // blocks) - 1).bit_length()
            if -(-length // size) == blocks:
                self._found = size
        return self._found or _MOONCAKE_BLOCK_TOKENS


def is_conversation(record: dict[str, Any]) -> bool:
    return "requests" in record and "block_size" in record


class Conversation:
    def __init__(self, record: dict[str, Any]) -> None:
        self.name = str(record.get("id", "conversation"))
        self._size = check_position("block_size", record["block_size"], least=1)
        scope = record.get("hash_id_scope", "local")
        if scope not in ("local", "global"):
            raise LogError(f"hash_id_scope is {quote(scope)}; give 'local' or 'global'")
        self._own = _digest(record)
        self._scope = self._own if scope == "local" else ""
        self.turns = sorted(_turns(record), key=_time_of)

    def request(self, turn: dict[str, Any], number: int) -> Request:
        ids = read_list(turn, "hash_ids")
        length = check_position("in", turn.get("in"))
        if _lacks_tail(ids, self._size, length):
            ids = [*ids, f"tail {self._own} {number}"]
        # Two models share no KV.
        scope = f"{self._scope} {turn.get('model')}"
        return Request.from_packed(_tokens(ids, self._size, length, scope))


def _turns(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A subagent's requests stand inside an item of their own."""
    pending = read_list(record, "requests")[::-1]
    while pending:
        item = pending.pop()
        if not isinstance(item, dict):
            raise LogError(f"requests holds {quote(item)}; give objects with 'in' and 'hash_ids'")
        if "requests" in item:
            pending += read_list(item, "requests")[::-1]
        else:
            yield item


def _time_of(turn: dict[str, Any]) -> float:
    time = turn.get("t")
    return time if isinstance(time, int | float) else 0


def _stated_size(record: dict[str, Any]) -> int | None:
    size = record.get("block_size")
    return None if size is None else check_position("block_size", size, least=1)


def _lacks_tail(ids: list[Any], size: int, length: int) -> bool:
    """Some traces give an id to whole blocks only."""
    return len(ids) == length // size and length % size > 0


def _digest(record: dict[str, Any]) -> str:
    return sha256(msgspec.json.encode(record)).hexdigest()


def _tokens(ids: list[Any], size: int, length: int, scope: str) -> bytes:
    check_token_count(length)
    needed = -(-length // size)
    if len(ids) != needed:
        raise LogError(
            f"input_length {length} takes {needed} hash_ids of {size} tokens, and there are "
            f"{len(ids)}; if the trace's blocks have another size, give --block-size"
        )
    tokens = min(size, length)
    return b"".join([_block(each, tokens, scope) for each in ids])[: length * TOKEN_BYTES]


def _block(block_id: object, tokens: int, scope: str) -> bytes:
    if type(block_id) is int and 0 <= block_id < _FIRST_TOKEN and not scope:
        return (_FIRST_TOKEN + block_id).to_bytes(TOKEN_BYTES, "little") * tokens
    if type(block_id) not in (int, str):
        raise LogError(f"a hash id is {quote(block_id)}; give integers or text")
    digest = sha256(f"{scope} {block_id!a}".encode()).digest()[: 2 * TOKEN_BYTES]
    pair = (int.from_bytes(digest) | _TWO_FIRST_TOKENS).to_bytes(2 * TOKEN_BYTES, "little")
    return (pair * -(-tokens // 2))[: tokens * TOKEN_BYTES]
