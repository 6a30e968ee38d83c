"""The checks that are under way in an engine, and what follows from their verdicts.

Until its verdict, a request's blocks stay out of vLLM's cache and its stores are withheld. The
verdict comes with the request's first step, before vLLM sees any token of that step.
"""

import itertools
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from keyengine.adapters.common.checks import Checker, Cut, Reading, Source, Verdict, suspect_entry
from keyengine.adapters.lmcache.admission import Admission
from keyengine.adapters.lmcache.check_hooks import SchedulerHooks
from keyengine.adapters.lmcache.check_probes import readings_in
from keyengine.adapters.lmcache.tier import Tier
from keyengine.adapters.lmcache.transfers import NULL_BLOCK, Transfer
from keyengine.adapters.vllm import RequestKeys
from keyengine.adapters.vllm.metrics import Tally
from keyengine.errors import printable
from keyengine.key import KeyChain


@dataclass
class Stay:
    """What checks know of an admission."""

    request: Any
    keys: RequestKeys
    admission: Admission
    namespace: str
    lot: float
    chains: tuple[KeyChain, ...]  # those that it looks up
    refused: set[int] = field(default_factory=set)  # schemas
    hit: KeyChain | None = None  # what was found of the chain that it loads
    is_sampled: bool = False
    cut: Cut | None = None
    is_awaited: bool = False  # its verdict is out
    is_rejected: bool = False
    step: Any = None  # vLLM's output for the step that computes the compared token
    withheld: list[Transfer] = field(default_factory=list)

    def source_of(self, keys: KeyChain) -> Source:
        return Source(self.namespace, keys.schema)

    def store_nothing_under(self, schema: int) -> None:
        self.admission.stored[schema] = sys.maxsize


class Verdicts:
    def __init__(
        self, checker: Checker, scheduler: Any, ranks: int, tally: Tally, tier: Tier | None
    ) -> None:
        self.hooks = SchedulerHooks(scheduler, self._before_output, self._drop_stores)
        self.stays: dict[str, Stay] = {}  # the present one of each request
        self._checker = checker
        self._ranks = ranks
        self._tally = tally
        self._tier = tier
        self._running: list[Stay] = []
        self._doomed: dict[str, Stay] = {}
        self._released: list[Transfer] = []
        self._numbers = itertools.count()

    @property
    def has_stores(self) -> bool:
        return bool(self._released)

    def replace(self, request_id: str, stay: Stay | None) -> None:
        """The request has given up the blocks of its earlier stay, if it had one."""
        self.hooks.held.discard(request_id)
        self._doomed.pop(request_id, None)
        if stay is None:
            if ended := self.stays.pop(request_id, None):
                self._discard_stores(ended)  # it was aborted, and its step may never report
            self.hooks.cold.discard(request_id)
        else:
            self.stays[request_id] = stay

    def await_verdict(self, stay: Stay) -> None:
        stay.is_awaited = True
        self.hooks.held.add(stay.request.request_id)

    def runs_in(self, stay: Stay, step: Any) -> None:
        stay.step = step
        self._running.append(stay)

    def withhold(self, stay: Stay, stores: list[Transfer]) -> None:
        """The request may end with its verdict, so the stores keep their own hold on its blocks."""
        for store in stores:
            self.hooks.pin(_blocks_of(store))
        stay.withheld += stores

    def take_stores(self) -> list[Transfer]:
        """Those of hits that passed, each in a session of its own. For the step being built."""
        stores = self._released
        self._released = []
        self._unpin(stores)
        return [each._replace(session=f"{each.session}.c{next(self._numbers)}") for each in stores]

    def judge(self, stay: Stay, reading: Reading | None) -> Verdict:
        assert stay.hit is not None
        source = stay.source_of(stay.hit)
        request = f"request {printable(stay.request.request_id)}"
        verdict = self._checker.judge(request, source, stay.hit, stay.cut, reading)
        self._tally.count_check(source.schema, verdict.value, reading and reading.distance)
        return verdict

    def announce(self, stay: Stay) -> None:
        """Tell routers what the lookups found."""
        if self._tier is None:
            return
        for keys in stay.chains:
            found = stay.admission.hits.get(keys.schema)
            if found is not None and self._checker.refusal(stay.source_of(keys), keys) is None:
                self._tier.looked_up(stay.request, keys, found)

    def _before_output(self, step: Any, report: Any) -> None:
        if due := [stay for stay in self._running if stay.step is step]:
            self._running = [stay for stay in self._running if stay.step is not step]
            self._settle(due, report)
        for request_id, stay in list(self._doomed.items()):
            if self.hooks.start_anew(stay.request):
                del self._doomed[request_id]

    def _settle(self, due: list[Stay], report: Any) -> None:
        by_ticket = defaultdict(list)
        for ticket, reading in readings_in(report):
            by_ticket[ticket].append(reading)
        passed = []
        for stay in due:
            readings = by_ticket[stay.admission.nonce]
            verdict = self.judge(stay, max(readings) if len(readings) >= self._ranks else None)
            if verdict is Verdict.PASSED:
                passed.append(stay)
                continue
            self._reject(stay)
            if verdict is Verdict.FAILED:
                self._distrust(stay)
        # Last, since another's failure may have cast doubt on them.
        for stay in passed:
            self._accept(stay)

    def _accept(self, stay: Stay) -> None:
        assert stay.hit is not None
        stay.is_awaited = False
        if stay.is_rejected:
            self._discard_stores(stay)
            return
        stay.keys.count_hit(stay.hit.schema, stay.admission.loaded_tokens)
        self._tally.count_hit(stay.hit.schema, stay.admission.loaded_tokens)
        self.announce(stay)
        self._released += stay.withheld
        stay.withheld = []
        if self._is_present(stay):
            self.hooks.release(stay.request)

    def _reject(self, stay: Stay) -> None:
        """Nothing more of this stay is sent, stored, or cached by vLLM."""
        stay.is_rejected = True
        stay.admission.is_foreign = True
        self._discard_stores(stay)
        if self._is_present(stay):
            request_id = stay.request.request_id
            self.hooks.held.add(request_id)
            self.hooks.cold.add(request_id)
            self._doomed[request_id] = stay

    def _distrust(self, failed: Stay) -> None:
        """Requests that were not sampled may have used the same entries."""
        assert failed.hit is not None
        source = failed.source_of(failed.hit)
        failed.keys.count_bypass(suspect_entry())
        # One schema's entries may be copies of the other's.
        for keys in failed.chains:
            found = chunks_within(keys, failed.admission.hits.get(keys.schema, 0))
            self._checker.suspect(failed.source_of(keys), found)
            if self._tier is not None:
                self._tier.forget(found)
        is_stopped = source in self._checker.stopped
        for stay in self.stays.values():
            if not stay.admission.is_allocated:
                continue
            has_local_hit = stay.admission.local_tokens > 0
            is_akin = has_local_hit and (is_stopped or _start_alike(stay, failed))
            if is_akin or self._has_loaded_suspects(stay):
                self._reject(stay)
            elif is_stopped and stay.namespace == source.namespace:
                stay.store_nothing_under(source.schema)
        # Nothing tells which blocks earlier requests computed on those entries.
        self.hooks.evict_all()
        if is_stopped:
            self._tally.note_stop(source.schema, source.namespace)
            if self._tier is not None:
                self._tier.forget_all()

    def _has_loaded_suspects(self, stay: Stay) -> bool:
        if stay.hit is None or not stay.admission.loaded_tokens:
            return False
        skipped = len(chunks_within(stay.hit, stay.admission.local_tokens))
        return self._checker.refusal(stay.source_of(stay.hit), stay.hit, skipped) is not None

    def _is_present(self, stay: Stay) -> bool:
        return self.stays.get(stay.request.request_id) is stay

    def _drop_stores(self) -> None:
        """vLLM cannot reset its cache while blocks are pinned, and may then discard their KV."""
        self.take_stores()
        for stay in self._running:
            self._discard_stores(stay)

    def _discard_stores(self, stay: Stay) -> None:
        self._unpin(stay.withheld)
        stay.withheld = []

    def _unpin(self, stores: list[Transfer]) -> None:
        for store in stores:
            self.hooks.unpin(_blocks_of(store))


def chunks_within(keys: KeyChain, tokens: int) -> KeyChain:
    return keys.prefix(sum(end <= tokens for _, end in keys.spans))


def _start_alike(one: Stay, other: Stay) -> bool:
    """By vLLM's hashes or by our keys: the fault may be that the keys miss a difference."""
    if one.request.block_hashes[:1] == other.request.block_hashes[:1]:
        return True
    firsts = [keys.prefix(1).texts() for keys in other.chains]
    return any(keys.prefix(1).texts() in firsts for keys in one.chains)


def _blocks_of(store: Transfer) -> list[int]:
    """From the first token on, where LMCache starts a layerwise store for a `kv_producer`."""
    return [block for table in store.group_blocks for block in table if block != NULL_BLOCK]
