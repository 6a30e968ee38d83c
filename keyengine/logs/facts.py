"""A request's identity as digests, taken from its fields and not from any key."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from keyengine.producers.base import Producer
from keyengine.request import Request, values
from keyengine.request.extra_key import EncodedKey

ROOT = sha256(b"keyengine/footprint").digest()
DIGEST_BYTES = 8

Part: TypeAlias = Literal["lora", "cache_salt", "tags", "media_ids", "media_spans", "plugin"]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Digest: TypeAlias = Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]


class Fact(Struct, frozen=True, array_like=True, order=True, gc=False):
    """One piece of identity, which changes the KV from token `start` on."""

    start: Count
    part: Part
    digest: _Digest


class PluginUse(Struct, frozen=True, array_like=True, gc=False):
    """The fields that a plugin was given, and the extra keys that it made of them."""

    name: str
    given: _Digest
    made: bytes  # empty if it made none
    start: Count


def digest_of(kind: str, value: object) -> bytes:
    return sha256(ROOT + values.encode([kind, value])).digest()[:DIGEST_BYTES]


def facts_of(request: Request, plugin_extras: Sequence[EncodedKey]) -> tuple[Fact, ...]:
    facts = []
    if lora := request.lora:
        weights = lora.digest or [lora.name]
        facts.append(Fact(lora.start, "lora", digest_of("lora", [weights, lora.start])))
    if request.cache_salt:
        facts.append(Fact(0, "cache_salt", digest_of("cache_salt", request.cache_salt)))
    if request.tags:
        facts.append(Fact(0, "tags", digest_of("tags", request.tags)))
    for item in request.mm:
        facts.append(Fact(item.offset, "media_ids", digest_of("media", item.identifier)))
        facts.append(
            Fact(item.offset, "media_spans", digest_of("span", [item.offset, item.length]))
        )
    for extra in plugin_extras:
        facts.append(Fact(extra.start, "plugin", digest_of("plugin", extra)))
    facts.sort()
    return tuple(facts)


def use_of(plugin: Producer, request: Request, extras: Sequence[EncodedKey]) -> PluginUse | None:
    """None if the request has none of the plugin's own fields, and it made nothing."""
    given = {}
    for field in request.identity_fields():
        table, _, name = field.partition(".")
        if name and field in plugin.covers:
            given[field] = _comparable(getattr(request, table)[name])
    own = [extra for extra in extras if extra.producer == plugin.name]
    if not (given or own):
        return None
    made = digest_of("made", sorted(map(values.encode, own))) if own else b""
    start = min((extra.start for extra in own), default=0)
    return PluginUse(plugin.name, digest_of("given", given), made, start)


def _comparable(value: object, depth: int = 2) -> object:
    """`value` in a form that can be encoded, and in which 2 and 2.0 are one number."""
    if depth < values.MAX_DEPTH and isinstance(value, Mapping):
        return {ascii(name): _comparable(item, depth + 1) for name, item in value.items()}
    if depth < values.MAX_DEPTH and isinstance(value, list | tuple):
        return [_comparable(item, depth + 1) for item in value]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return ascii(value)
