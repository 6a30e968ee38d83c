"""One request's block hashes. vLLM needs one for every block, so nothing here raises.

A hash is the block's digest only while the block holds, or will hold, the KV that the digest names.
Every other hash is random: it hits nothing, and nothing hits it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from keyengine.adapters.vllm.followed import FollowedRequest
from keyengine.adapters.vllm.scheduler.naming import BlockNaming
from keyengine.adapters.vllm.tracking import Chain
from keyengine.adapters.vllm.weights import Weights, weights_changed
from keyengine.errors import IdentityError, KeyEngineError
from keyengine.request.identity import Media


class BlockHasher:
    """Takes the place of a request's own hasher, and replaces the hashes that it has."""

    def __init__(self, request: Any, naming: BlockNaming) -> None:
        self.request = request
        self._naming = naming
        self._followed = FollowedRequest(request, naming.shared)
        self._weights: Weights | None = None
        self._chain: Chain | None = None
        self._digests_left = 0  # with no chain, how many of the first hashes are still digests
        self._preemptions = request.num_preemptions
        self._refusal: KeyEngineError | None = None
        self._has_local_media = False
        self._is_muted = False
        naming.shared.scheduled[id(request)] = self._followed
        request._block_hasher = self
        self._name_anew(self._identify())

    def __call__(self, request: Any) -> list[bytes]:
        """vLLM calls this whenever tokens arrive, for the hashes that the request lacks."""
        first = len(request.block_hashes)
        end = self._blocks_in(request.num_tokens)
        if end <= first or self._is_muted:
            return []
        digests = self._digests(first, end)
        if digests is not None:
            return digests
        size = self._naming.hash_bytes
        noise = os.urandom((end - first) * size)
        return [noise[start : start + size] for start in range(0, len(noise), size)]

    def before_lookup(self) -> None:
        """The request holds no KV, so it takes the names of the weights that are loaded now."""
        weights = self._identify()
        is_same = self._weights == (None if isinstance(weights, KeyEngineError) else weights)
        is_preempted = self._preemptions != self.request.num_preemptions
        if not is_same or (self._chain is None and (is_preempted or self._digests_left)):
            self._name_anew(weights)
        self._count_bypass()

    def before_step(self) -> None:
        """The request is about to get blocks for a step, which vLLM caches under its hashes."""
        weights = self._identify()  # for a refused request too, since a worker may read its LoRA
        if self._chain is not None and weights != self._weights:
            self._refuse(weights if isinstance(weights, KeyEngineError) else weights_changed())
        if self._chain is None:
            self._count_bypass()
            # A load that fails takes computed tokens back, so this can happen more than once.
            computed = self._blocks_in(self.request.num_computed_tokens)
            if computed < self._digests_left:
                self._replace_from(computed)

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """vLLM adds a streamed part inside, and asks for hashes before it has set its fields."""
        had = len(self.request.block_hashes)
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False
        hashes = self.request.block_hashes
        kept = min(len(hashes), self.request.num_computed_tokens // self._naming.block_tokens)
        if self._chain is not None:
            if refusal := self._followed.screen():
                self._refuse(refusal)
            elif kept and self._digests(kept - 1, kept) not in (None, [hashes[kept - 1]]):
                self._refuse(_drafted_for_dropped_token())
        self._replace_from(kept, had)
        self._count_bypass()

    def finish(self) -> None:
        # No cycle may be left: a request can hold images, and vLLM seldom runs the collector.
        self.request._block_hasher = None
        self._chain = None
        self._refusal = None
        del self._naming.shared.scheduled[id(self.request)]
        self._followed.finish()

    def _identify(self) -> Weights | KeyEngineError:
        try:
            return self._naming.shared.weights.identify(self.request.lora_request)
        except KeyEngineError as error:
            return error

    def _name_anew(self, weights: Weights | KeyEngineError) -> None:
        self._preemptions = self.request.num_preemptions
        self._weights = None
        self._chain = None
        if isinstance(weights, KeyEngineError):
            self._refusal = weights
        else:
            self._weights = weights
            self._refusal = self._followed.screen() or self._start_chain(weights)
        self._replace_from(0)

    def _start_chain(self, weights: Weights) -> KeyEngineError | None:
        engine = self._naming.engine_for(weights.version)
        try:
            reading = self._followed.read(weights)
            self._chain = Chain(reading, engine, weights.lora, will_grow=True, rename=self._rename)
        except KeyEngineError as error:
            return error
        return None

    def _rename(self, item: Media) -> Media:
        if self.request.cache_salt or not self._naming.is_local(item):
            return item
        self._has_local_media = True
        return self._naming.local_name(item)

    def _digests(self, first: int, end: int) -> list[bytes] | None:
        """None if the request is refused."""
        if self._chain is None:
            return None
        try:
            keys = self._chain.level().keys
        except KeyEngineError as error:
            self._followed.forget_reading()
            self._refuse(error)
            return None
        digests = keys.digest_list(first)
        del digests[end - first :]
        return digests

    def _refuse(self, cause: KeyEngineError) -> None:
        self._chain = None
        self._refusal = cause
        self._digests_left = len(self.request.block_hashes)

    def _replace_from(self, block: int, had: int = 0) -> None:
        """`had` is how many hashes there were, if vLLM has dropped some already."""
        self._digests_left = min(self._digests_left, block)
        replaced = max(had, len(self.request.block_hashes)) - block
        del self.request.block_hashes[block:]
        self.request.update_block_hashes()
        self._naming.connectors.forget_hashes(self.request.request_id, replaced)

    def _count_bypass(self) -> None:
        """A name that holds in this engine alone costs a hit only where a connector shares KV."""
        if self._refusal is not None:
            self._followed.count_bypass(self._refusal)
        elif self._naming.connectors and self._weights is not None:
            try:
                self._weights.check_shareable()
            except IdentityError as error:
                self._followed.count_bypass(error)
            if self._has_local_media:
                self._followed.count_bypass(_local_uuid())

    def _blocks_in(self, tokens: int) -> int:
        return max(tokens - self._naming.lookahead, 0) // self._naming.block_tokens


def _local_uuid() -> IdentityError:
    return IdentityError(
        "a client chose a media item's id, so its KV is shared within this engine only; send a "
        "cache_salt, or set trust_uuids under [producer.mm_hash]",
        reason="untrusted_uuid",
    )


def _drafted_for_dropped_token() -> IdentityError:
    return IdentityError(
        "the drafter's KV of a cached block was made for a token that a streamed part replaced",
        reason="token_replaced",
    )
