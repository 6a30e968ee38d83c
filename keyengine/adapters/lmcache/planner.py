"""The scheduler's side of both connectors: what to look up, load and store, and under which keys.

Every transfer takes its keys from the request's one tracker.
"""

import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keyengine.adapters.lmcache.admission import Admission
from keyengine.adapters.lmcache.block_tables import BlockTables, Scheduled
from keyengine.adapters.lmcache.grouping import Grouping, Run
from keyengine.adapters.lmcache.releases import reads_no_external_kv
from keyengine.adapters.lmcache.settings import check_flattened_tags, check_request_options
from keyengine.adapters.lmcache.store_limits import (
    allowed_tokens,
    final_tokens,
    next_final_at,
    whole_chunks,
)
from keyengine.adapters.lmcache.tier import Tier
from keyengine.adapters.lmcache.transfers import Lookups, Policy, Transfer
from keyengine.adapters.vllm import RequestKeys, VLLMAdapter
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.metrics import Tally
from keyengine.adapters.vllm.requests import lmcache_options
from keyengine.errors import IdentityError
from keyengine.key import KeyChain
from keyengine.legacy.plan import Plan


@dataclass
class _Tracked:
    request: VLLMRequest
    keys: RequestKeys


class Step(NamedTuple):
    loads: list[Transfer]
    stores: list[Transfer]
    preempted: list[Admission]
    failed_loads: list[str]  # requests that wait for a load that cannot be made


class Planner:
    def __init__(
        self,
        adapter: VLLMAdapter,
        lookups: Lookups,
        policy: Policy,
        grouping: Grouping,
        tier: Tier | None = None,
    ) -> None:
        self.adapter = adapter
        self.tally = Tally(adapter)
        self.tier = tier
        self._lookups = lookups
        self._policy = policy
        self._config = adapter.engine.config
        adapter.shared.stores_output = policy.stores_decode
        self._weights = adapter.shared.weights
        self._grouping = grouping
        self._tables = BlockTables(grouping)
        self._mark = secrets.token_hex(8)  # other engines on the server see the same request ids
        self._admitted = 0
        self._requests: dict[str, _Tracked] = {}
        self._admissions: dict[str, Admission] = {}
        self._next = Step([], [], [], [])
        self._step_number = 0

    def bind(self, pool: Any) -> None:
        """`pool` is vLLM's `BlockPool`."""
        self._tables.hash_block_size = pool.hash_block_size
        if self.tier is not None:
            self.tier.bind(pool)

    def match(self, request: VLLMRequest, local_tokens: int) -> int | None:
        """How many tokens past vLLM's own hit can be loaded. None while a lookup is under way."""
        options = lmcache_options(request)
        waiting = self._admissions.get(request.request_id)
        # vLLM asks in every step. The request and its weights are judged again with the answer.
        if waiting is not None and not waiting.look_up(self._lookups, options):
            return None
        admission = self._admit(request, local_tokens)
        if not admission.look_up(self._lookups, options):
            return None
        if admission.lookups_began is not None:
            self.tally.count_lookup(time.monotonic() - admission.lookups_began)
            admission.lookups_began = None
        if not admission.reads:
            return 0
        policy = self._policy
        hit = admission.hit_tokens
        if self._grouping.has_state and hit >= request.num_tokens:
            hit = 0  # a prefill connector has shortened the prompt since the lookup
        if policy.skips_last:
            hit = min(hit, self._floor(request.num_tokens - policy.skips_last))
        if policy.most_load and hit - local_tokens > policy.most_load:
            hit = self._floor(local_tokens + policy.most_load)
        # The last token is always computed, for its logits.
        gain = min(hit, request.num_tokens - 1) - local_tokens
        admission.matched_tokens = gain if gain >= max(policy.least_load, 1) else 0
        return admission.matched_tokens

    def allocated(
        self, request: VLLMRequest, blocks: Sequence[list[int]], external_tokens: int
    ) -> None:
        """`blocks` are the request's, for each KV group. Only a load needs them."""
        admission = self._admissions.get(request.request_id)
        if admission is None or admission.is_allocated:
            return
        admission.is_allocated = True
        admission.allocated_in = self._step_number
        admission.stored = dict(admission.hits)
        admission.loaded_tokens = external_tokens
        if self.tier is not None:
            self._announce(self.tier, request, admission)
        if not external_tokens:
            admission.settle(self._lookups)
        elif external_tokens < admission.matched_tokens and not self._grouping.is_plain:
            # The lookup found a window or a state for the end of its hit, and for no other.
            self._next.failed_loads.append(request.request_id)
            admission.settle(self._lookups)
        else:
            keys = admission.best()
            admission.loaded_schema = keys.schema
            start = admission.local_tokens
            end = next(end for _, end in keys.spans if end >= start + external_tokens)
            run = Run(start, end, self._grouping.up_to(blocks, end))
            load = _transfer(request, admission, keys, run)
            self._next.loads.append(load)
            admission.settle(self._lookups, load, self._floor(start))

    def step(self, output: Any) -> Step:
        """What the workers do around the forward pass that `output` describes."""
        step = self._next
        self._next = Step([], [], [], [])
        if eventful := self._tables.skim(output, self._admissions):
            with self._weights.one_step():
                for scheduled in eventful:
                    step.stores.extend(self._advance(scheduled, output))
        else:
            self._weights.follow_version_file()  # an update counts even if it is undone later
        self._step_number += 1
        return step

    def finish(self, request: VLLMRequest) -> Admission | None:
        tracked = self._requests.pop(request.request_id, None)
        if tracked is not None:
            tracked.keys.finish()
        self._tables.forget(request.request_id)
        admission = self._admissions.pop(request.request_id, None)
        if admission is not None and not admission.is_allocated:
            admission.settle(self._lookups)
        return admission

    def _admit(self, request: VLLMRequest, local_tokens: int) -> Admission:
        request_id = request.request_id
        if request_id not in self._requests:
            self._requests[request_id] = _Tracked(request, self.adapter.track(request))
        tracked = self._requests[request_id]
        plan = tracked.keys.start(local_tokens)
        reads = tuple(filter(len, self._readable(request, plan, local_tokens)))
        if reads_no_external_kv(request) or self._has_refused_options(tracked):
            reads = ()
        admission = self._admissions.get(request_id)
        if admission is not None:
            if admission.loaded_tokens and admission.preemptions == request.num_preemptions:
                # vLLM asks again because the load failed. Another hit would fail the same way.
                reads = ()
            elif not admission.is_allocated:
                if not admission.reads or _first_keys(reads) == _first_keys(admission.reads):
                    admission.local_tokens = local_tokens
                    return admission
                admission.settle(self._lookups)  # the weights changed while the request waited
            self._next.preempted.append(admission)
        written = {keys.schema for keys in plan.writes} if self._policy.stores else ()
        self._admitted += 1
        nonce = f"{self._mark}-{self._admitted}"
        admission = Admission(request_id, nonce, request.num_preemptions, reads, written)
        admission.local_tokens = local_tokens
        self._admissions[request_id] = admission
        return admission

    def _readable(self, request: VLLMRequest, plan: Plan, local_tokens: int) -> Sequence[KeyChain]:
        """The last token is computed again, and a state that has taken it in cannot go back."""
        if not self._grouping.has_state:
            return plan.reads
        chunks = (request.num_tokens - 1) // self._config.chunk_size
        return [keys.prefix(min(len(keys), chunks)) for keys in plan.reads]

    def _announce(self, tier: Tier, request: VLLMRequest, admission: Admission) -> None:
        for keys in admission.reads:
            if keys.schema in admission.hits:
                tier.looked_up(request, keys, admission.hits[keys.schema])

    def _advance(self, scheduled: Scheduled, output: Any) -> list[Transfer]:
        admission = self._admissions[scheduled.request_id]
        self._follow(admission, scheduled, output)
        computed = scheduled.computed + output.num_scheduled_tokens[scheduled.request_id]
        stores = self._stores(admission, computed, output)
        self._tables.rest(admission, self._quiet_below(admission))
        return stores

    def _quiet_below(self, admission: Admission) -> float:
        if self._grouping.has_state:
            return 0  # the end of any step may leave a state
        if admission.is_foreign or not self._policy.stores:
            return math.inf
        request = self._requests[admission.request_id].request
        return next_final_at(request, admission.offered, self._config, self._policy)

    def _follow(self, admission: Admission, scheduled: Scheduled, output: Any) -> None:
        tracked = self._requests[admission.request_id]
        if scheduled.starts:
            if not admission.has_run:
                self._note_first_step(admission, scheduled)
            # A streaming request starts anew with each part, and a part brings its own options.
            admission.is_foreign |= self._has_refused_options(tracked)
        self._tables.follow(admission, scheduled)
        if self._grouping.has_state:
            prompt_tokens = tracked.request.num_prompt_tokens
            self._tables.note_states(admission, scheduled, output, prompt_tokens)

    def _note_first_step(self, admission: Admission, scheduled: Scheduled) -> None:
        admission.has_run = True
        keys = self._requests[admission.request_id].keys
        waited = admission.allocated_in != self._step_number
        if self._tables.stands_on_foreign_kv(admission, scheduled, waited):
            admission.is_foreign = True
            keys.count_bypass(_foreign_kv())
        # Only now is it known how much of the load arrived.
        loaded = min(admission.loaded_tokens, scheduled.computed - admission.local_tokens)
        if loaded > 0 and admission.loaded_schema is not None:
            keys.count_hit(admission.loaded_schema, loaded)
            self.tally.count_hit(admission.loaded_schema, loaded)

    def _has_refused_options(self, tracked: _Tracked) -> bool:
        try:
            if options := lmcache_options(tracked.request):
                check_request_options(options, self._config.waive)
                if self._policy.flattens_tags:
                    check_flattened_tags(options)
        except IdentityError as error:
            tracked.keys.count_bypass(error)
            return True
        return False

    def _stores(self, admission: Admission, computed: int, output: Any) -> list[Transfer]:
        tracked = self._requests[admission.request_id]
        request = tracked.request
        ready = final_tokens(request, computed, self._config, self._policy)
        if ready <= admission.offered or admission.is_foreign or not self._policy.stores:
            return []
        admission.offered = ready
        ready = allowed_tokens(request, lmcache_options(request), ready, self._config, self._policy)
        stores = []
        for chain in tracked.keys.plan().writes if ready else ():
            stored = admission.stored.get(chain.schema, 0)
            end = self._last_end(chain, ready)
            if end <= stored:
                continue
            admission.stored[chain.schema] = end
            blocks = self._grouping.up_to(self._tables.current(admission, output), end)
            wanted = Run(self._floor(stored), end, blocks)
            for run in self._grouping.storable(wanted, admission.state_ends):
                stores.append(_transfer(request, admission, chain, run))
                admission.has_stored = True
                if self.tier is not None:
                    self.tier.describe(request, chain, run.start, run.end)
        return stores

    def _last_end(self, chain: KeyChain, ready: int) -> int:
        """Where the last of the chain's chunks ends that lie within `ready` tokens."""
        size = self._config.chunk_size
        if ready % size:  # the end of the prompt, whose partial chunk not every chain has
            return max((end for _, end in chain.spans if end <= ready), default=0)
        return min(ready, len(chain) * size)

    def _floor(self, tokens: int) -> int:
        return whole_chunks(tokens, self._config)


def _transfer(request: VLLMRequest, admission: Admission, keys: KeyChain, run: Run) -> Transfer:
    session = admission.session(keys)
    return Transfer(request.request_id, session, keys, *run, lmcache_options(request))


def _foreign_kv() -> IdentityError:
    return IdentityError(
        "the request stands on KV that another connector loaded, or that a refused request "
        "computed, so nothing of it is stored",
        reason="foreign_kv",
    )


def _first_keys(chains: tuple[KeyChain, ...]) -> list[list[str]]:
    """Other weights change every key of a chain, and so the first."""
    return [chain.prefix(1).texts() for chain in chains]
