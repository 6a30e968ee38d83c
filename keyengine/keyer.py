"""What an engine and its trackers share: a config, made ready to key requests."""

from functools import cached_property
from typing import Any

from msgspec.structs import replace

from keyengine.config import Config
from keyengine.key import Keys, Scope, tenant_handle
from keyengine.legacy.keys import LegacyKeys, overruns
from keyengine.legacy.phases import PhasePolicy
from keyengine.legacy.plan import Plan
from keyengine.legacy.schema import LegacySchema
from keyengine.producers.runner import ProducerRunner
from keyengine.request import Request
from keyengine.request.extra_key import EncodedKey
from keyengine.request.placeholders import PlaceholderGuard
from keyengine.request.tokens import pack
from keyengine.schema.chained import Chained
from keyengine.schema.segmented import Segmented
from keyengine.schema.v2 import Hasher, layout_id
from keyengine.targets import target_of

_MOST_TENANTS = 1024


class Keyer:
    def __init__(self, config: Config, producers: ProducerRunner) -> None:
        self.config = config
        self.producers = producers
        hasher = Hasher(config)
        self.schema = (Segmented if config.separator else Chained)(config, hasher)
        self.scope = Scope(hasher.namespace_id, None, layout_id(config), *config.stored_ranks)
        self.target = target_of(config)
        self.clean_for_matches = config.legacy.clean_for == hasher.namespace_id
        self.phase = PhasePolicy.of(self)
        self._needles = {token: pack([token]) for token in config.placeholder_token_ids}
        self._scopes: dict[bytes, Scope] = {}  # by salt, for the tenants that were seen lately
        is_unvouched = self.phase.is_migrating and not self.phase.reads_legacy
        self._no_legacy = "not_clean" if is_unvouched else None
        if self.phase.reads_legacy:
            _ = self.legacy  # a profile that cannot be recomputed fails at start-up

    @cached_property
    def legacy(self) -> LegacySchema:
        return LegacySchema(self.config)

    def scope_for(self, request: Request) -> Scope:
        salt = request.cache_salt
        if salt is None:
            return self.scope
        spelled = salt.encode()  # a subclass of str could call two salts equal
        scope = self._scopes.get(spelled)
        if scope is None:
            if len(self._scopes) >= _MOST_TENANTS:
                self._scopes.clear()
            scope = self._scopes[spelled] = replace(self.scope, tenant=tenant_handle(salt))
        return scope

    def new_guard(self) -> PlaceholderGuard | None:
        return PlaceholderGuard(self._needles) if self._needles else None

    def admit(self, request: Request, legacy_only: bool = False) -> list[EncodedKey]:
        """The request's extra keys, or the reason why it cannot be keyed."""
        producers = self.producers
        fields = request.identity_fields()
        if fields:
            producers.check_covered(fields, legacy_only)
        if self._needles:
            PlaceholderGuard(self._needles).check(request.packed_tokens, request.mm)
        return producers.extras(request, fields) if fields or producers.plugins else []

    def plan(
        self, keys: Keys | None, old: LegacyKeys | None = None, *, lost: str | None = None
    ) -> Plan:
        """From the chains that the phase reads, or what legacy keys would have `lost`."""
        current = () if keys is None else (keys,)
        if old is None:
            return Plan(current, current, lost or self._no_legacy)
        if self.config.separator and overruns(old):
            return Plan(current, current, "separator")
        both = (*current, old)
        return Plan(both, both if self.phase.writes_legacy else current)

    def __reduce__(self) -> tuple[Any, ...]:
        return Keyer, (self.config, self.producers)
