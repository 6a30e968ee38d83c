"""The planner of an engine that checks its hits. It cuts sampled ones, and avoids suspect ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keyengine.adapters.common.checks import Checker, Cut, Source
from keyengine.adapters.lmcache.admission import Admission
from keyengine.adapters.lmcache.block_tables import Scheduled
from keyengine.adapters.lmcache.check_probes import Probe, Spot
from keyengine.adapters.lmcache.check_verdicts import Stay, Verdicts, chunks_within
from keyengine.adapters.lmcache.grouping import alignment_of
from keyengine.adapters.lmcache.planner import Planner
from keyengine.adapters.lmcache.tier import Tier
from keyengine.adapters.lmcache.transfers import Transfer
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.key import KeyChain
from keyengine.legacy.plan import Plan


class CheckStep(NamedTuple):
    probes: Sequence[Probe] = ()
    stores: Sequence[Transfer] = ()  # no request holds their blocks after this step


class _Shortened(NamedTuple):
    """A request that looks up again, only as far as the chunk that was picked."""

    chunks: int
    hits: dict[int, int]  # of its first lookups


class CheckingPlanner(Planner):
    def __init__(self, *arguments: Any, scheduler: Any, ranks: int) -> None:
        super().__init__(*arguments)
        options = self.adapter.shared.options
        self._checker = Checker(
            options.check_rate, options.legacy_check_rate, options.check_tolerance
        )
        self._scheduler = scheduler
        self._ranks = ranks
        self._alignment = alignment_of(self._grouping.groups)
        self._refused: set[int] = set()  # the schemas that `_readable` last left out
        self._shortened: dict[str, _Shortened] = {}
        self._probes: list[Probe] = []

    def bind(self, pool: Any) -> None:
        super().bind(pool)
        self._verdicts = Verdicts(
            self._checker, self._scheduler, self._ranks, self.tally, self.tier
        )

    @property
    def has_stores(self) -> bool:
        return self._verdicts.has_stores

    def take_check_step(self) -> CheckStep:
        """What checks add to the step that was just planned."""
        probes = self._probes
        self._probes = []
        return CheckStep(probes, self._verdicts.take_stores())

    def match(self, request: VLLMRequest, local_tokens: int) -> int | None:
        gain = super().match(request, local_tokens)
        if gain is None:
            return None
        stay = self._verdicts.stays[request.request_id]
        admission = stay.admission
        stay.hit = stay.cut = None
        stay.is_sampled = False
        if not gain or request.request_id in self._verdicts.hooks.cold:
            return 0
        stay.hit = chunks_within(admission.best(), admission.hit_tokens)
        stay.is_sampled = self._checker.samples(stay.lot, stay.hit.schema)
        if not stay.is_sampled:
            return gain
        # The prompt's last token is loaded too, though it is no gain.
        end = min(local_tokens + gain + 1, admission.hit_tokens)
        end -= end % self._alignment
        stay.cut = self._cut(stay.request, stay.hit, range(local_tokens + 1, end))
        if stay.cut is None:
            return 0
        if self._grouping.objects and stay.cut.token != end - 1:
            # The lookup found a window for the end of its hit, and for no other.
            self._shortened[request.request_id] = _Shortened(stay.cut.chunk + 1, admission.hits)
            admission.settle(self._lookups)
            self._next.preempted.append(self._admissions.pop(request.request_id))
            return self.match(request, local_tokens)
        admission.matched_tokens = stay.cut.token - local_tokens
        return admission.matched_tokens

    def allocated(
        self, request: VLLMRequest, blocks: Sequence[list[int]], external_tokens: int
    ) -> None:
        verdicts = self._verdicts
        stay = verdicts.stays.get(request.request_id)
        if stay is None or stay.admission.is_allocated:
            return
        if stay.cut is not None and external_tokens:
            verdicts.await_verdict(stay)
        elif stay.is_sampled and stay.cut is None:
            verdicts.judge(stay, None)
        super().allocated(request, blocks, external_tokens)
        verdicts.hooks.cold.discard(request.request_id)
        if stay.is_awaited:
            stay.admission.loaded_schema = None  # it counts as a hit once it has passed
        if shortened := self._shortened.pop(request.request_id, None):
            stay.admission.stored |= shortened.hits
        for schema in stay.refused:
            stay.store_nothing_under(schema)

    def finish(self, request: VLLMRequest) -> Admission | None:
        self._verdicts.replace(request.request_id, None)
        self._shortened.pop(request.request_id, None)
        return super().finish(request)

    def _cut(self, request: Any, hit: KeyChain, usable: range) -> Cut | None:
        if request.request_id in self._shortened:
            usable = usable[-1:]
        # A window is loaded for the token at a chunk's end, and does not reach back further.
        cut = self._checker.cut(hit, usable, _media_of(request) if self._grouping.is_plain else ())
        if cut is None or cut.token % self._alignment:
            return cut
        # vLLM would give the load no block for a block's first token.
        return cut._replace(token=cut.token + 1)

    def _readable(self, request: VLLMRequest, plan: Plan, local_tokens: int) -> list[KeyChain]:
        self._refused = set()
        readable = []
        namespace = self._weights.last_engine.namespace_id
        first_chunk = local_tokens // self._config.chunk_size
        shortened = self._shortened.get(request.request_id)
        for keys in super()._readable(request, plan, local_tokens):
            refusal = self._checker.refusal(Source(namespace, keys.schema), keys, first_chunk)
            if refusal is None:
                readable.append(keys.prefix(shortened.chunks) if shortened else keys)
                continue
            self._refused.add(keys.schema)
            if len(self._refused) == len(plan.reads):
                self._requests[request.request_id].keys.count_bypass(refusal)
        return readable

    def _admit(self, request: VLLMRequest, local_tokens: int) -> Admission:
        admission = super()._admit(request, local_tokens)
        stay = self._verdicts.stays.get(request.request_id)
        if stay is None or stay.admission is not admission:
            is_same_try = stay is not None and not stay.admission.is_allocated
            lot = stay.lot if stay and is_same_try else self._checker.draw()
            keys = self._requests[request.request_id].keys
            namespace = self._weights.last_engine.namespace_id
            stay = Stay(request, keys, admission, namespace, lot, admission.reads)
            self._verdicts.replace(request.request_id, stay)
        stay.refused |= self._refused
        return admission

    def _announce(self, tier: Tier, request: VLLMRequest, admission: Admission) -> None:
        stay = self._verdicts.stays[request.request_id]
        if not stay.is_awaited:
            self._verdicts.announce(stay)

    def _advance(self, scheduled: Scheduled, output: Any) -> list[Transfer]:
        stay = self._verdicts.stays[scheduled.request_id]
        if not stay.is_awaited:
            return super()._advance(scheduled, output)
        if not stay.admission.has_run:
            self._verdicts.runs_in(stay, output)
            # Otherwise the load fell short. With no reading, what did arrive is not used.
            if stay.cut is not None and scheduled.computed == stay.cut.token:
                self._probes.append(self._probe(stay.admission.nonce, scheduled, output))
        self._verdicts.withhold(stay, super()._advance(scheduled, output))
        return []

    def _probe(self, ticket: str, first: Scheduled, output: Any) -> Probe:
        count = output.num_scheduled_tokens[first.request_id]
        spots = []
        for group, table in zip(self._grouping.groups, first.blocks, strict=True):
            place, kept = divmod(first.computed, group.block_size)
            spots.append(Spot(table[place], min(count, group.block_size - kept) / group.block_size))
        return Probe(ticket, tuple(spots))


def _media_of(request: Any) -> list[range]:
    """The tokens that the media themselves fill, less the text between their tiles."""
    return [
        range(first, last + 1)
        for feature in request.mm_features
        for first, last in feature.mm_position.extract_embeds_range()
    ]
