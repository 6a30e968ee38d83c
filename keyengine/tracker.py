"""The keys of a request that grows, gains media or is cut back."""

from collections.abc import Iterable
from typing import Any

from keyengine.errors import RequestError
from keyengine.key import Keys
from keyengine.keyer import Keyer
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.plan import Plan
from keyengine.request import Request
from keyengine.request.extra_key import EncodedKey
from keyengine.request.identity import Media, PromptEmbeds
from keyengine.request.limits import check_position, check_token_count
from keyengine.request.request import check_media
from keyengine.request.tokens import TOKEN_BYTES, pack


class _Watched(Request):
    """Notes whether a producer read the tokens. If none did, more tokens change no extra key."""

    __slots__ = ("_source", "was_read")

    def __init__(self, identity: Request, source: bytearray) -> None:
        for slot in Request.__slots__:
            setattr(self, slot, getattr(identity, slot))
        self._source = source
        self.was_read = False

    @property
    def packed_tokens(self) -> bytes:
        if not self.was_read:
            self._packed = bytes(self._source)
            self.was_read = True
        return self._packed


class Tracker:
    """Always holds what a fresh computation would give, and hashes only what is new.

    Made by `KeyEngine.track`. A refused change leaves it as it was. It is for one thread at a time.
    """

    def __init__(self, keyer: Keyer, request: Request) -> None:
        self._keyer = keyer
        self._scope = keyer.scope_for(request)
        self._state = keyer.schema.start()
        self._legacy: LegacyKeys | None = None
        self._packed = bytearray(request.packed_tokens)
        self._adopt(request.replace(tokens=()), self._packed, unchanged=0)

    @property
    def token_count(self) -> int:
        return len(self._packed) // TOKEN_BYTES

    @property
    def request(self) -> Request:
        """The request as it stands now."""
        return _Watched(self._identity, self._packed).replace()

    @property
    def keys(self) -> Keys:
        """The schema 2 keys as they stand now. Later changes do not alter what is returned."""
        if not self._keyer.phase.uses_schema_2:
            self._keyer.producers.check_covered(self._identity)
        return self._state.keys(self._scope, self._packed)

    @property
    def plan(self) -> Plan:
        """The keys to read and to write in the engine's phase."""
        return self._keyer.plan(self._identity, self._extras, lambda: self.keys, self._legacy_keys)

    def extend(self, tokens: Any, mm: Iterable[Media] | None = ()) -> None:
        """Append tokens, and any media that came with them, at offsets from the prompt's start."""
        added = pack(tokens)
        media = () if mm is None or mm == () else check_media(mm)
        before = self.token_count
        check_token_count(before + len(added) // TOKEN_BYTES)
        self._packed += added
        try:
            if media or self._reads_tokens:
                identity = self._identity.replace(mm=self._identity.mm + media)
                self._adopt(identity, self._packed, unchanged=before)
                return
            if self._guard is not None:
                self._guard.check(self._packed, since=before)
        except RequestError:
            del self._packed[before * TOKEN_BYTES :]
            raise
        self._state.advance(self._packed)

    def truncate(self, token_count: int) -> None:
        """Keep `token_count` tokens, and forget the media and embeddings that start after them."""
        cut = check_position("the token count to keep", token_count)
        if cut > self.token_count:
            raise RequestError(
                f"cannot truncate to {cut} tokens: the tracker holds {self.token_count}"
            )
        embeds = self._identity.prompt_embeds
        identity = self._identity.replace(
            mm=[item for item in self._identity.mm if item.offset < cut],
            prompt_embeds=embeds and PromptEmbeds(embeds.rows[:cut]),
        )
        self._adopt(identity, self._packed[: cut * TOKEN_BYTES], unchanged=cut)

    def _adopt(self, identity: Request, packed: bytearray, unchanged: int) -> None:
        """Check a new state in full, and only then take it."""
        keyer = self._keyer
        watched = _Watched(identity, packed)
        keyer.producers.check_covered(identity, legacy_only=not keyer.phase.uses_schema_2)
        guard = keyer.guard_for(identity)
        if guard is not None:
            guard.check(packed)
        self._extras: list[EncodedKey] = keyer.producers.extras(watched)
        self._identity = identity
        self._packed = packed
        self._guard = guard
        self._reads_tokens = watched.was_read
        self._state.rewind(unchanged, self._extras)
        self._state.advance(packed)

    def _legacy_keys(self) -> LegacyKeys:
        schema = self._keyer.config.legacy.schema
        self._legacy = self._keyer.legacy_keys(self.request, schema, self._legacy)
        return self._legacy
