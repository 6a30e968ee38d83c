"""What one record of a log says beyond its keys."""

import pickle
from hashlib import sha256
from typing import NamedTuple

from xxhash import xxh3_128_digest

from keyengine.engine import KeyEngine
from keyengine.errors import RequestError
from keyengine.key import SCHEMA
from keyengine.legacy.keys import LegacyKeys
from keyengine.logs import LogEntry
from keyengine.logs.keyed import hidden_suffix
from keyengine.migration.deployment import Flatten
from keyengine.request.tokens import TOKEN_BYTES


class Spellings(NamedTuple):
    """The hidden suffixes under which a store may have a request's entries."""

    own: str
    lookalikes: list[str]  # in some of its forms only, where they are another request's too
    is_flattened: bool = False  # `own` is another request's too


_NO_SUFFIX = Spellings("", [])


def spellings(logged: LogEntry, old: LegacyKeys, flatten: Flatten) -> Spellings:
    suffix = old.scope.suffix
    if not suffix:
        return _NO_SUFFIX
    keyed = logged.keyed
    if keyed is None or keyed.legacy is None:
        own = hidden_suffix(suffix)
        spelled = list(map(hidden_suffix, flatten(suffix).values()))
    else:
        own = suffix
        spelled = [keyed.legacy.flattened.get(slash, own) for slash in flatten("/").values()]
    if len(spelled) == 1:
        [only] = spelled
        return Spellings(only, [], only != own)
    return Spellings(own, sorted(set(spelled) - {own}))


def is_carried(logged: LogEntry, engine: KeyEngine) -> bool:
    """Whether a legacy key holds all of the request's identity."""
    if logged.has_embeds or hides_identity(logged):
        return False
    if logged.keyed is not None:
        return logged.keyed.lost is None
    try:
        return logged.known is None or engine.lost_by_legacy_key(logged.known) is None
    except RequestError:
        return False


def hides_identity(logged: LogEntry) -> bool:
    """Whether the request bypassed for something that its record does not hold."""
    reason = logged.outcome.bypass_reason if logged.outcome and logged.bypassed else None
    return not (reason is None or reason.startswith("legacy_") or reason == "whole_prompt")


def loaded(logged: LogEntry, spans: list[tuple[int, int]]) -> int:
    """How many of its legacy entries the request found in the store."""
    outcome = logged.outcome
    if outcome is None or outcome.hit_schema in (None, SCHEMA):
        return 0
    # A whole prompt that hits is reported less its last token, which the engine computes again.
    return sum(start < outcome.hit_tokens for start, _ in spans)


def witness_id(logged: LogEntry, entries: list[bytes], end: int) -> bytes:
    """Tokens from `end` on are left out: they have no key, and a short tail could be guessed."""
    facts = [logged.request_id, logged.timestamp, logged.bypassed, logged.has_embeds]
    content = b""
    if logged.keyed is not None:
        content = b"".join(logged.keyed.digests)
    elif (request := logged.known) is not None:
        content = xxh3_128_digest(request.packed_tokens[: end * TOKEN_BYTES])
        if request.identity_fields():
            content += pickle.dumps(request.replace(tokens=()), protocol=5)
    return sha256(b"".join([ascii(facts).encode(), content, *entries])).digest()[:16]
