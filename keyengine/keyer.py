"""What an engine and its trackers share: a config, made ready to key requests."""

from collections.abc import Callable, Sequence
from functools import cached_property

from msgspec.structs import replace

from keyengine.config import Config
from keyengine.key import Keys, Scope, end_of, tenant_handle
from keyengine.legacy.keys import LegacyKeys, LegacySchema
from keyengine.legacy.losses import lost_by_legacy_key
from keyengine.legacy.phases import PhasePolicy
from keyengine.legacy.plan import Plan
from keyengine.producers.placeholder_substitution import PlaceholderSubstitution
from keyengine.producers.runner import ProducerRunner
from keyengine.request import Request
from keyengine.request.extra_key import EncodedKey
from keyengine.request.placeholders import PlaceholderGuard
from keyengine.request.tokens import TOKEN_BYTES
from keyengine.schema.chained import Chained
from keyengine.schema.segmented import Segmented
from keyengine.schema.v2 import Hasher, layout_id
from keyengine.targets import target_of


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
        if self.phase.reads_legacy:
            _ = self.legacy  # a profile that cannot be recomputed fails at start-up

    @cached_property
    def legacy(self) -> LegacySchema:
        return LegacySchema(self.config)

    def scope_for(self, request: Request) -> Scope:
        salt = request.cache_salt
        return self.scope if salt is None else replace(self.scope, tenant=tenant_handle(salt))

    def guard_for(self, request: Request) -> PlaceholderGuard | None:
        ids = self.config.placeholder_token_ids
        return PlaceholderGuard(ids, request.mm) if ids else None

    def admit(self, request: Request, *, legacy_only: bool = False) -> list[EncodedKey]:
        """The request's extra keys, or the reason why it cannot be keyed."""
        self.producers.check_covered(request, legacy_only=legacy_only)
        if guard := self.guard_for(request):
            guard.check(request.packed_tokens)
        return self.producers.extras(request)

    def legacy_keys(
        self, request: Request, schema: int, earlier: LegacyKeys | None = None
    ) -> LegacyKeys:
        packed = PlaceholderSubstitution.rewrite(request, schema)
        return self.legacy.keys(request, packed, schema, earlier)

    def plan(
        self,
        identity: Request,
        extras: Sequence[EncodedKey],
        keys: Callable[[], Keys],
        legacy_keys: Callable[[], LegacyKeys],
    ) -> Plan:
        """Only the chains that the phase needs are hashed."""
        phase = self.phase
        current = (keys(),) if phase.uses_schema_2 else ()
        if not phase.reads_legacy:
            return Plan(current, current, "not_clean" if phase.is_migrating else None)
        lost = lost_by_legacy_key(self.config, identity, extras)
        if lost is not None:
            return Plan(current, current, lost)
        old = legacy_keys()
        if self.config.separator and end_of(old.spans) * TOKEN_BYTES > len(old.packed_tokens):
            return Plan(current, current, "separator")  # overlapping matches moved LMCache's spans
        both = (*current, old)
        return Plan(both, both if phase.writes_legacy else current)
