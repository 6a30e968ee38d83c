"""A prompt with all its identity. It is checked once, when built, and never changes."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Never, Self

from keyengine.errors import RequestError, unknown_name
from keyengine.request import copies, values
from keyengine.request.arguments import (
    TagValue,
    check_embeds,
    check_lora,
    check_media,
    gather_tags,
    present,
)
from keyengine.request.identity import LoRA, Media, PromptEmbeds
from keyengine.request.limits import check_text
from keyengine.request.sameness import is_same
from keyengine.request.tokens import TokenView, copy_packed, pack, unpack

# Identity fields that a producer can cover, besides "extra.NAME" and "request_configs.NAME".
IDENTITY_FIELDS = ("mm", "lora", "cache_salt", "prompt_embeds", "tags")
_ARGUMENTS = (*IDENTITY_FIELDS, "request_configs", "extra")
_EMPTY: Mapping[str, Any] = MappingProxyType({})


class Request:
    """Tokens and whatever else decides their KV. The arguments are copied, never modified.

    `tags` gains the `lmcache.tag.*` entries of `request_configs`. Its other `lmcache.*` entries
    are storage options and no part of a key. `extra` holds fields for plugin producers.
    """

    __slots__ = (
        "_cache_salt",
        "_extra",
        "_lora",
        "_mm",
        "_packed",
        "_prompt_embeds",
        "_request_configs",
        "_tags",
    )

    def __init__(
        self,
        tokens: Any,
        mm: Iterable[Media] | None = None,
        lora: LoRA | str | None = None,
        cache_salt: str | None = None,
        prompt_embeds: Any = None,
        tags: Mapping[str, TagValue] | None = None,
        request_configs: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            problem = unknown_name("request field", next(iter(unknown)), _ARGUMENTS)
            raise RequestError(f"{problem}; a plugin's fields go in extra")
        self._packed = pack(tokens)
        self._mm = () if mm is None else check_media(mm)
        self._lora = lora if lora is None or type(lora) is LoRA else check_lora(lora)
        if cache_salt is not None:
            cache_salt = check_text("cache_salt", cache_salt, allow_empty=True) or None
        self._cache_salt = cache_salt
        self._prompt_embeds = None if prompt_embeds is None else check_embeds(prompt_embeds)
        self._extra = _EMPTY if extra is None else copies.sealed(present("extra", extra))
        self._tags = self._request_configs = _EMPTY
        if tags is not None or request_configs is not None:
            self._tags, self._request_configs = gather_tags(tags, request_configs)

    @classmethod
    def from_packed(cls, packed: bytes, **identity: Any) -> Self:
        """Build a request from token ids already packed as uint32 little-endian."""
        if "tokens" in identity:
            raise RequestError("from_packed takes the tokens as its first argument only")
        packed = copy_packed(packed)
        request = cls((), **identity)
        request._packed = packed
        return request

    def replace(self, **changes: Any) -> "Request":
        """A copy with some of the constructor's arguments replaced."""
        arguments = self._identity() | changes
        if "tokens" in arguments:
            return Request(**arguments)
        return Request.from_packed(self.packed_tokens, **arguments)

    @property
    def packed_tokens(self) -> bytes:
        """The token ids as uint32 little-endian."""
        return self._packed

    @property
    def tokens(self) -> TokenView:
        """The token ids, as a read-only sequence of ints."""
        return unpack(self.packed_tokens)

    @property
    def mm(self) -> tuple[Media, ...]:
        return self._mm

    @property
    def lora(self) -> LoRA | None:
        return self._lora

    @property
    def cache_salt(self) -> str | None:
        return self._cache_salt

    @property
    def prompt_embeds(self) -> PromptEmbeds | None:
        return self._prompt_embeds

    @property
    def tags(self) -> Mapping[str, TagValue]:
        return self._tags

    @property
    def request_configs(self) -> Mapping[str, Any]:
        """The entries that are not tags."""
        return self._request_configs

    @property
    def extra(self) -> Mapping[str, Any]:
        return self._extra

    def identity_fields(self) -> list[str]:
        """The names of the identity that this request carries; a producer must cover each."""
        # Through the properties, as producers read them: a subclass may override one.
        fields = []
        if self.mm:
            fields.append("mm")
        if self.lora is not None:
            fields.append("lora")
        if self.cache_salt:
            fields.append("cache_salt")
        if self.prompt_embeds is not None:
            fields.append("prompt_embeds")
        if self.tags:
            fields.append("tags")
        if request_configs := self.request_configs:
            own = [name for name in request_configs if not name.startswith("lmcache.")]
            fields += [f"request_configs.{name}" for name in own]
        if extra := self.extra:
            fields += [f"extra.{name}" for name in extra]
        return fields

    def _identity(self) -> dict[str, Any]:
        found = {name: getattr(self, name) for name in _ARGUMENTS}
        return {
            name: dict(value) if isinstance(value, Mapping) else value
            for name, value in found.items()
            if value
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Request):
            return NotImplemented
        return self is other or (
            self.packed_tokens == other.packed_tokens
            and is_same(self._identity(), other._identity())
            # To Python 1, 1.0 and True are equal, but they have different keys.
            and values.encode(self._tags) == values.encode(other._tags)
        )

    def __hash__(self) -> int:
        return hash((self.packed_tokens, self._mm, self._lora, self._cache_salt))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.packed_tokens, self._identity())

    def __repr__(self) -> str:
        # Reprs end up in logs, so this one shows neither tokens nor the salt.
        return f"<Request of {', '.join([f'{len(self.tokens)} tokens', *self.identity_fields()])}>"


def _restore(packed: bytes, identity: dict[str, Any]) -> Request:
    return Request.from_packed(packed, **identity)


def check_request(request: Request) -> Request:
    if not isinstance(request, Request):
        raise RequestError(f"the request is of type {type(request).__name__}; pass Request(tokens)")
    return request


def for_one_reader(request: Request) -> Request:
    """An equal request that copies each editable value only once, however often it is read."""
    extra = copies.for_one_reader(request._extra)
    request_configs = copies.for_one_reader(request._request_configs)
    if extra is request._extra and request_configs is request._request_configs:
        return request
    own = object.__new__(type(request))
    state: Any = object.__getstate__(request)
    attributes, slots = state
    for name, value in ((attributes or {}) | slots).items():
        object.__setattr__(own, name, value)
    own._extra = extra
    own._request_configs = request_configs
    return own
