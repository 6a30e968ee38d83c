"""The scheduler's side of both connectors: what to look up, load and store, and under which keys.

Every transfer takes its keys from the request's one tracker. Each chain of keys has a session of
its own, and each admission new ones, since LMCache files locks and hashes under a session's name.
"""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from keyengine.adapters.lmcache.foreign_blocks import ForeignBlocks
from keyengine.adapters.lmcache.releases import reads_no_external_kv, resumed_requests
from keyengine.adapters.lmcache.settings import check_request_options
from keyengine.adapters.vllm import RequestKeys, VLLMAdapter
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.requests import lmcache_options
from keyengine.errors import IdentityError
from keyengine.key import KeyChain

_NULL_BLOCK = 0


class Transfer(NamedTuple):
    """Move the KV of tokens [start, end). `blocks` are the request's, from its first token."""

    request_id: str
    session: str
    keys: KeyChain
    start: int
    end: int
    blocks: list[int]
    options: dict[str, Any]

    def blocks_from(self, token: int, block_size: int) -> set[int]:
        """The blocks that a load leaves unfilled if it gets no further than `token`."""
        if token >= self.end:
            return set()
        return set(self.blocks[token // block_size :]) - {_NULL_BLOCK}


class Lookups(Protocol):
    def poll(self, session: str, keys: KeyChain, options: dict[str, Any]) -> int | None:
        """Start a lookup or go on with it. The tokens that it found and locked, once known."""

    def unlock_tail(self, session: str, start: int, end: int) -> None:
        """Unlock the tokens that a lookup found past the end of its load."""

    def settle(self, session: str, keys: KeyChain, unlock: int | None, loads: bool) -> None:
        """End a lookup, and unlock its first `unlock` tokens: None if it gave no answer yet."""


@dataclass(frozen=True)
class Policy:
    """LMCache's settings that say how much to move."""

    stores: bool
    stores_decode: bool
    priority_limit: int | None = None
    least_load: int = 0
    most_load: int = 0
    skips_last: int = 0


@dataclass
class Admission:
    """A request from a lookup until it is preempted or ends."""

    request_id: str
    preemptions: int
    reads: tuple[KeyChain, ...] = ()
    hits: dict[int, int] = field(default_factory=dict)  # by schema, like `stored`
    stored: dict[int, int] = field(default_factory=dict)
    blocks: list[int] = field(default_factory=list)
    local_tokens: int = 0
    loaded_tokens: int = 0
    offered: int = 0
    is_allocated: bool = False
    has_run: bool = False
    is_foreign: bool = False  # its KV is not known to be what its keys name
    has_stored: bool = False
    sessions: set[str] = field(default_factory=set)
    nonce: str = field(default_factory=lambda: secrets.token_hex(8))

    def session(self, keys: KeyChain) -> str:
        name = f"{self.request_id}/{self.nonce}.{keys.schema}"
        self.sessions.add(name)
        return name

    def best(self) -> KeyChain:
        return max(self.reads, key=lambda keys: self.hits[keys.schema])


def request_of_session(session: str) -> str:
    request_id, _, _ = session.rpartition("/")
    return request_id


@dataclass
class _Tracked:
    request: VLLMRequest
    keys: RequestKeys
    is_counted: bool = False  # among the bypasses


class Step(NamedTuple):
    loads: list[Transfer]
    stores: list[Transfer]
    preempted: list[Admission]


class Planner:
    def __init__(
        self, adapter: VLLMAdapter, lookups: Lookups, policy: Policy, block_size: int
    ) -> None:
        self.adapter = adapter
        self._lookups = lookups
        self._policy = policy
        self._block_size = block_size
        self._config = adapter.engine.config
        self._requests: dict[str, _Tracked] = {}
        self._admissions: dict[str, Admission] = {}
        self._foreign = ForeignBlocks()
        self._loads: list[Transfer] = []
        self._preempted: list[Admission] = []

    def match(self, request: VLLMRequest, local_tokens: int) -> int | None:
        """How many tokens past vLLM's own hit can be loaded. None while a lookup is under way."""
        admission = self._admit(request, local_tokens)
        options = lmcache_options(request)
        for keys in admission.reads:
            if keys.schema not in admission.hits:
                hit = self._lookups.poll(admission.session(keys), keys, options)
                if hit is not None:
                    admission.hits[keys.schema] = hit
        if len(admission.hits) < len(admission.reads):
            return None
        if not admission.reads:
            return 0
        policy = self._policy
        hit = max(admission.hits.values())
        if policy.skips_last:
            hit = min(hit, self._floor(request.num_tokens - policy.skips_last))
        if policy.most_load and hit - local_tokens > policy.most_load:
            hit = self._floor(local_tokens + policy.most_load)
        # The last token is always computed, for its logits.
        gain = min(hit, request.num_tokens - 1) - local_tokens
        return gain if gain >= max(policy.least_load, 1) else 0

    def allocated(self, request: VLLMRequest, blocks: list[int], external_tokens: int) -> None:
        admission = self._admissions.get(request.request_id)
        if admission is None or admission.is_allocated:
            return
        admission.is_allocated = True
        admission.blocks = list(blocks)
        admission.stored = dict(admission.hits)
        if not external_tokens:
            self._settle(admission)
            return
        keys = admission.best()
        start = admission.local_tokens
        end = next(end for _, end in keys.spans if end >= start + external_tokens)
        load = self._transfer(request, admission, keys, start, end)
        self._loads.append(load)
        admission.loaded_tokens = external_tokens
        self._settle(admission, load)

    def step(self, output: Any) -> Step:
        """What the workers do around the forward pass that `output` describes."""
        stores: list[Transfer] = []
        for request_id, computed in self._follow_blocks(output):
            stores += self._stores(request_id, computed + output.num_scheduled_tokens[request_id])
        step = Step(self._loads, stores, self._preempted)
        self._loads = []
        self._preempted = []
        return step

    def finish(self, request: VLLMRequest) -> Admission | None:
        tracked = self._requests.pop(request.request_id, None)
        if tracked is not None:
            tracked.keys.finish()
        admission = self._admissions.pop(request.request_id, None)
        if admission is not None and not admission.is_allocated:
            self._settle(admission)
        return admission

    def _admit(self, request: VLLMRequest, local_tokens: int) -> Admission:
        request_id = request.request_id
        if request_id not in self._requests:
            self._requests[request_id] = _Tracked(request, self.adapter.track(request))
        tracked = self._requests[request_id]
        reads = tuple(keys for keys in tracked.keys.start(local_tokens).reads if len(keys))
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
                self._settle(admission)  # the weights changed while the request waited
            self._preempted.append(admission)
        admission = Admission(request_id, request.num_preemptions, reads, local_tokens=local_tokens)
        self._admissions[request_id] = admission
        return admission

    def _settle(self, admission: Admission, load: Transfer | None = None) -> None:
        """A load unlocks the chunks that it reads. All others are unlocked here."""
        for keys in admission.reads:
            session = admission.session(keys)
            hit = admission.hits.get(keys.schema)
            if load is None or load.keys is not keys:
                self._lookups.settle(session, keys, hit, False)
                continue
            if hit is not None and hit > load.end:
                self._lookups.unlock_tail(session, load.end, hit)
            self._lookups.settle(session, keys, self._floor(load.start), True)
        admission.reads = ()

    def _follow_blocks(self, output: Any) -> Iterator[tuple[str, int]]:
        for new in output.scheduled_new_reqs:
            if admission := self._admissions.get(new.req_id):
                self._place(admission, new.block_ids[0], new.num_computed_tokens)
                yield new.req_id, new.num_computed_tokens
        cached = output.scheduled_cached_reqs
        resumed = resumed_requests(cached)
        for request_id, added, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if admission := self._admissions.get(request_id):
                blocks = added[0] if added else []
                if request_id in resumed:
                    self._place(admission, blocks, computed)
                else:
                    admission.blocks += blocks
                    self._foreign.note_written(blocks, is_foreign=admission.is_foreign)
                yield request_id, computed

    def _place(self, admission: Admission, blocks: list[int], computed: int) -> None:
        """A request starts to run on `blocks`, which hold `computed` tokens already."""
        admission.blocks = list(blocks)
        shared = admission.local_tokens // self._block_size
        tracked = self._requests[admission.request_id]
        if not admission.has_run:
            admission.has_run = True
            # vLLM leaves the last, partial block of its own hit out of `local_tokens`.
            known = admission.local_tokens + admission.loaded_tokens + self._block_size - 1
            if computed > known or self._foreign.holds_any(blocks[:shared]):
                admission.is_foreign = True
                self._count(tracked, _foreign_kv())
        # A streaming request comes here with each part, and a part brings its own options.
        admission.is_foreign |= self._has_refused_options(tracked)
        self._foreign.note_written(blocks[shared:], is_foreign=admission.is_foreign)

    def _has_refused_options(self, tracked: _Tracked) -> bool:
        try:
            if options := lmcache_options(tracked.request):
                check_request_options(options, self._config.waive)
        except IdentityError as error:
            self._count(tracked, error)
            return True
        return False

    def _count(self, tracked: _Tracked, cause: IdentityError) -> None:
        if not tracked.is_counted:
            tracked.is_counted = True
            self.adapter.shared.bypasses.record(cause)

    def _stores(self, request_id: str, computed: int) -> list[Transfer]:
        tracked = self._requests[request_id]
        request = tracked.request
        admission = self._admissions[request_id]
        policy = self._policy
        prompt = request.num_prompt_tokens
        # Draft KV is final only once the tokens that it looks ahead to are computed.
        ready = min(computed, request.num_tokens) - self._config.lookahead
        if not policy.stores_decode:
            ready = min(ready, prompt)
        if not (self._config.partial_chunks and ready == prompt):
            ready = self._floor(ready)
        if ready <= admission.offered or admission.is_foreign or not policy.stores:
            return []
        admission.offered = ready
        options = lmcache_options(request)
        limit = policy.priority_limit
        most = options.get("lmcache.max_offload_tokens")
        if options.get("lmcache.skip_save") or (limit is not None and request.priority > limit):
            return []
        if isinstance(most, int) and most < ready:
            ready = self._floor(most)
        stores = []
        for chain in tracked.keys.plan().writes:
            stored = admission.stored.get(chain.schema, 0)
            end = max((end for _, end in chain.spans if end <= ready), default=0)
            if end > stored:
                stores.append(self._transfer(request, admission, chain, self._floor(stored), end))
                admission.stored[chain.schema] = end
                admission.has_stored = True
        return stores

    def _transfer(
        self, request: VLLMRequest, admission: Admission, keys: KeyChain, start: int, end: int
    ) -> Transfer:
        count = -(-end // self._block_size)
        # vLLM may take less of a hit than a whole chunk; the rest of that chunk goes nowhere.
        blocks = admission.blocks[:count] + [_NULL_BLOCK] * (count - len(admission.blocks))
        session = admission.session(keys)
        options = lmcache_options(request)
        return Transfer(request.request_id, session, keys, start, end, blocks, options)

    def _floor(self, tokens: int) -> int:
        return max(tokens - tokens % self._config.chunk_size, 0)


def _foreign_kv() -> IdentityError:
    return IdentityError(
        "the request stands on KV that another connector loaded, or that a refused request "
        "computed, so nothing of it is stored",
        reason="foreign_kv",
    )


def _first_keys(chains: tuple[KeyChain, ...]) -> list[list[str]]:
    """Other weights change every key of a chain, and so the first."""
    return [chain.prefix(1).texts() for chain in chains]
