"""Binds each media item's whole identifier, offset and length."""

import re

from keyengine.errors import ConfigError, IdentityError, quote
from keyengine.producers.base import check_flag
from keyengine.request import Request, values
from keyengine.request.extra_key import EncodedKey, ExtraKey, encoded_key
from keyengine.request.limits import check_text

_COUNTER_MARK = "-mm-"
_UUID_MARK = "uuid:"
# vLLM may put "uuid:" or a LoRA's prefix before either.
# All past ASCII counts as a letter, so that no version of Unicode refuses other ids than the next.
_COUNTER_ID = re.compile(r"(?:^|:)renderer[0-9]*-mm-[0-9]+-(?:\w|[^\0-\x7f])+-[0-9]+\Z", re.ASCII)


def is_counter_id(identifier: str) -> bool:
    """vLLM numbers media by process under some settings, so the ids repeat after a restart."""
    return _COUNTER_MARK in identifier and _COUNTER_ID.search(identifier) is not None


def is_client_uuid(identifier: str) -> bool:
    return identifier.startswith(_UUID_MARK) or f":{_UUID_MARK}" in identifier


class MediaHashProducer:
    name = "mm_hash"
    covers = ("mm",)
    _engine: str | None = None  # for one that a release pickled

    def __init__(self, *, trust_uuids: bool = False, engine: str | None = None) -> None:
        """`engine` says whose ids these are, where several engines have one namespace."""
        self._trust_uuids = check_flag("trust_uuids", trust_uuids)
        if engine is not None and not (isinstance(engine, str) and engine):
            raise ConfigError(f"the option engine is {quote(engine)}; give a name, such as 'vllm'")
        self._engine = None if engine is None else check_text("the option engine", engine)

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        extra_keys = []
        for item in request.mm:
            self._check(item.identifier, request)
            # No identifier can spell a list, whoever picks it.
            value = item.identifier if self._engine is None else (self._engine, item.identifier)
            extra_keys.append(ExtraKey(value, item.offset, item.end))
        return extra_keys

    def encoded_keys(self, request: Request) -> list[EncodedKey]:
        head = b"" if self._engine is None else values.pair_head(self._engine)
        extras = []
        for item in request.mm:
            identifier = item.identifier
            if _COUNTER_MARK in identifier or _UUID_MARK in identifier:
                self._check(identifier, request)
            value = head + values.encode(identifier)
            extras.append(encoded_key(("mm_hash", value, item.offset, item.offset + item.length)))
        return extras

    def _check(self, identifier: str, request: Request) -> None:
        if is_counter_id(identifier):
            raise IdentityError(
                f"media identifier {quote(identifier)} is a per-process counter and names "
                "other media after a restart; in vLLM, enable prefix caching or set "
                "mm_processor_cache_gb above 0",
                reason="counter_id",
            )
        if is_client_uuid(identifier) and not (request.cache_salt or self._trust_uuids):
            raise IdentityError(
                f"media identifier {quote(identifier)} was chosen by a client, and "
                "another can choose it too; send a cache_salt, or set trust_uuids under "
                "[producer.mm_hash]",
                reason="untrusted_uuid",
            )
