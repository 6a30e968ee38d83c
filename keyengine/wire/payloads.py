"""A request and its keys as msgspec structs, for the service and for connectors' own metadata.

Decoding refuses an unknown field, and packing refuses a value that would arrive as another.
"""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Self, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import astuple

from keyengine.errors import KeyFormatError, RequestError, quote
from keyengine.key import CacheEngineKey, Keys
from keyengine.request import Request, TagValue, values
from keyengine.request.identity import LoRA, Media, PromptEmbeds
from keyengine.request.limits import MAX_MEDIA_ITEMS, MAX_TOKENS
from keyengine.request.request import check_request

_DIGEST_SIZES = (32, 16)
_PLAIN_TYPES = frozenset([type(None), bool, int, float, str, bytes])
_Part = TypeVar("_Part", Media, LoRA)
_Position = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class WireRequest(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A `Request` with all its identity. `tokens` are uint32 little-endian."""

    tokens: bytes
    mm: Annotated[tuple[Media, ...], Meta(max_length=MAX_MEDIA_ITEMS)] | None = None
    lora: LoRA | None = None
    cache_salt: str | None = None
    prompt_embeds: Annotated[tuple[bytes | None, ...], Meta(max_length=MAX_TOKENS)] | None = None
    tags: dict[str, TagValue] | None = None
    request_configs: dict[str, Any] | None = None
    extra: dict[str, Any] | None = None

    @classmethod
    def from_request(cls, request: Request) -> Self:
        check_request(request)
        return cls(
            request.packed_tokens,
            tuple(map(_plain_struct, request.mm)) or None,
            None if request.lora is None else _plain_struct(request.lora),
            _plain(request.cache_salt),
            None if request.prompt_embeds is None else request.prompt_embeds.rows,
            _portable("tags", request.tags),
            _portable("request_configs", request.request_configs),
            _portable("extra", request.extra),
        )

    def to_request(self) -> Request:
        return Request.from_packed(
            self.tokens,
            mm=self.mm,
            lora=self.lora,
            cache_salt=self.cache_salt,
            prompt_embeds=None if self.prompt_embeds is None else PromptEmbeds(self.prompt_embeds),
            tags=self.tags,
            request_configs=_encodable("request_configs", self.request_configs),
            extra=_encodable("extra", self.extra),
        )

    def __repr__(self) -> str:
        # Reprs end up in logs, so this one shows neither tokens nor the salt.
        return f"<WireRequest of {len(self.tokens) // 4} tokens>"


def _encodable(field: str, entries: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """msgspec would quietly turn a set into a list or a UUID into text, so those are refused."""
    for name, value in (entries or {}).items():
        values.encode(value, f"{field}[{quote(name)}], to cross the wire,")
    return entries or None


def _portable(field: str, entries: Mapping[str, Any]) -> dict[str, Any] | None:
    return _plain(_encodable(field, dict(entries))) if entries else None


def _plain_struct(part: _Part) -> _Part:
    """msgspec cannot encode a subclass of str, such as NumPy's."""
    fields = astuple(part)
    if all(type(field) in _PLAIN_TYPES for field in fields):
        return part
    return type(part)(*map(_plain, fields))


def _plain(value: Any) -> Any:
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, Mapping):
        return {_plain(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        return value.encode().decode()  # str() of an enum member would give its name
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, float) else bytes(value)


class WireKeys(Struct, frozen=True, forbid_unknown_fields=True):
    """Schema 2 `Keys`. A key's text is `prefix` and then its digest in hex."""

    prefix: str
    digests: bytes
    spans: tuple[tuple[_Position, _Position], ...]

    @classmethod
    def from_keys(cls, keys: Keys) -> Self:
        if not isinstance(keys, Keys):
            kind = type(keys).__name__
            raise RequestError(f"the keys are of type {kind}; pass those of KeyEngine.keys")
        return cls(keys.scope.prefix, keys.digests, tuple(keys.spans))

    def to_keys(self) -> Keys:
        count = len(self.spans)
        digits = len(self.digests)
        size = next((size for size in _DIGEST_SIZES if size * count == digits), None)
        if size is None:
            raise KeyFormatError(
                f"the keys have {count} spans and {digits} bytes of digests; give 32 bytes for "
                "each span, or 16 under xxh3_128"
            )
        scope = CacheEngineKey.parse(self.prefix + "00" * size).scope
        if scope.prefix != self.prefix:
            raise KeyFormatError(f"the prefix {quote(self.prefix)} must end before the digest")
        reached = 0
        for start, end in self.spans:
            if not reached <= start < end:
                raise KeyFormatError(f"the span [{start}, {end}) is empty or out of order")
            reached = end
        return Keys(scope, size, self.digests, b"", tuple(self.spans), reached)
