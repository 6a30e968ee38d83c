"""The frames of protocol 1: a header and a body, each one msgpack map.

An unknown field is refused wherever it stands, since it may be identity. So any change to these
structs is a new protocol version; tests/wire/vectors.json pins them. A new setting goes into
`Settings.more`.
"""

from functools import cache
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct

from keyengine.errors import (
    IdentityError,
    KeyEngineError,
    KeyFormatError,
    LimitError,
    ProducerError,
    RequestError,
    StoreError,
)
from keyengine.wire.errors import MismatchError, ProtocolError, UnavailableError
from keyengine.wire.payloads import WireKeys, WireRequest
from keyengine.wire.repeats import has_repeated_key
from keyengine.wire.settings import Settings

PROTOCOL = 1
MAX_BATCH = 1024
# Every server takes this much, so a client has to ask for the limit only before a larger call.
LEAST_MESSAGE_LIMIT = 1 << 20
DEFAULT_MESSAGE_LIMIT = 16 << 20

_LONGEST_PROBLEM = 300
_Count = Annotated[int, Meta(ge=0)]


class Header(Struct, frozen=True, forbid_unknown_fields=True):
    protocol: int
    id: _Count | None
    schema: int
    namespace: str | None


class Preamble(Struct, frozen=True):
    """The part of a header that every protocol version keeps, so that any two can disagree."""

    protocol: int | None = None
    id: _Count | None = None


class _Body(Struct, frozen=True, forbid_unknown_fields=True, tag_field="op"):
    pass


class Query(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    request: WireRequest | None = None
    keys_digest: bytes | None = None
    keys: WireKeys | None = None


# Settings stay raw so that equal ones cost one comparison, and queries so that each fails alone.
class HelloCall(_Body, frozen=True, tag="hello", omit_defaults=True):
    settings: Settings | None = None


class KeysCall(_Body, frozen=True, tag="keys"):
    settings: Raw
    query: Raw
    worker_id: _Count = 0


class LookupCall(_Body, frozen=True, tag="lookup"):
    settings: Raw
    query: Raw


class BatchCall(_Body, frozen=True, tag="lookup_batch"):
    settings: Raw
    queries: list[Raw]


class StatsCall(_Body, frozen=True, tag="stats"):
    pass


class Hello(_Body, frozen=True, tag="hello"):
    """What a server is configured with."""

    phase: str
    max_message_bytes: int
    max_batch: int
    namespace_settings: dict[str, Any]
    settings: Settings


class KeysReply(_Body, frozen=True, tag="keys"):
    keys: WireKeys


class HitReply(_Body, frozen=True, tag="hit"):
    tokens: _Count
    chunks: _Count
    schema: int | None


class Refusal(_Body, frozen=True, tag="error", omit_defaults=True):
    kind: str
    reason: str
    message: str
    namespace_settings: dict[str, Any] | None = None


class BatchReply(_Body, frozen=True, tag="hits"):
    results: list[HitReply | Refusal]


class Stats(_Body, frozen=True, tag="stats"):
    """One server's counts since it started: by operation, by schema, and by reason."""

    calls: dict[str, int]
    lookups: int
    hits: dict[str, int]
    hit_tokens: dict[str, int]
    refusals: dict[str, int]
    dropped_replies: int


Call: TypeAlias = HelloCall | KeysCall | LookupCall | BatchCall | StatsCall
Reply: TypeAlias = Hello | KeysReply | HitReply | BatchReply | Stats | Refusal

# A subclass stands before its base.
_KINDS: dict[str, type[KeyEngineError]] = {
    "limit": LimitError,
    "identity": IdentityError,
    "producer": ProducerError,
    "request": RequestError,
    "mismatch": MismatchError,
    "protocol": ProtocolError,
    "unavailable": UnavailableError,
}

encode = msgspec.msgpack.Encoder().encode
_skim = msgspec.msgpack.Decoder(Raw).decode


@cache
def _decoder(shape: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(shape)


def decode(data: bytes | Raw, shape: Any, what: str) -> Any:
    """`data` as `shape`, or a typed error."""
    try:
        # Skimming allocates nothing, whereas decoding trusts a list that claims 2^32 items.
        _skim(data)
        decoded = _decoder(shape).decode(data)
        # A header is read again in full, and by then a refusal can name the call's id.
        if shape is not Preamble and has_repeated_key(data, decoded):
            raise ProtocolError(
                f"{what} has a map with one key twice, and either value may be the identity; "
                "send each key once"
            )
        return decoded
    except msgspec.ValidationError as error:
        problem = ascii(str(error)[:_LONGEST_PROBLEM])[1:-1]
        if problem.startswith("Object contains unknown field"):
            raise ProtocolError(
                f"{what} has an {problem.removeprefix('Object contains ')}; it may be identity, so "
                "it is not skipped: leave it out, or upgrade keyengine on the side that reads it",
                reason="unknown_field",
            ) from None
        raise ProtocolError(f"{what} does not fit protocol {PROTOCOL}: {problem}") from None
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError):
        # These messages can quote the bytes, which may be a salt's.
        raise ProtocolError(
            f"{what} is not one msgpack value with UTF-8 text, or is nested too deeply"
        ) from None


def refusal_of(error: KeyEngineError) -> Refusal:
    if isinstance(error, StoreError):
        kind = "unavailable"
    elif isinstance(error, KeyFormatError):
        kind = "request"
    else:
        kind = next((name for name, cls in _KINDS.items() if isinstance(error, cls)), "unavailable")
    # A plugin's message can hold anything, a lone surrogate included.
    return Refusal(kind, str(error.reason), str(error).encode(errors="backslashreplace").decode())


def error_of(refusal: Refusal) -> KeyEngineError:
    return _KINDS.get(refusal.kind, ProtocolError)(refusal.message, reason=refusal.reason)


def check_protocol(*, client: int | None, server: int | None) -> None:
    if client != server:
        raise MismatchError(
            f"the client speaks protocol {client} and the server protocol {server}; upgrade the "
            "older one",
            reason="protocol_mismatch",
        )


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(
            f"the message has {size:,} bytes, past the server's limit of {limit:,}; send less at "
            "once, or raise its --max-message-mib",
            reason="message_size",
        )


def check_batch(count: int) -> None:
    if count > MAX_BATCH:
        raise LimitError(f"the batch has {count:,} queries, past the limit of {MAX_BATCH:,}")
