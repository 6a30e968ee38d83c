"""Follows the blocks of running requests from step to step, and whose KV they hold."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keyengine.adapters.lmcache.admission import Admission
from keyengine.adapters.lmcache.foreign_blocks import ForeignBlocks
from keyengine.adapters.lmcache.grouping import Grouping, alignment_of
from keyengine.adapters.lmcache.releases import resumed_requests


class Scheduled(NamedTuple):
    """A request's part in a step."""

    request_id: str
    computed: int  # before the step
    blocks: Sequence[list[int]]  # for each KV group
    starts: bool  # then `blocks` are all that it has, and otherwise those that it gains


def scheduled_in(output: Any) -> Iterator[Scheduled]:
    for new in output.scheduled_new_reqs:
        yield Scheduled(new.req_id, new.num_computed_tokens, new.block_ids, True)
    cached = output.scheduled_cached_reqs
    resumed = resumed_requests(cached)
    for request_id, added, computed in zip(
        cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
    ):
        yield Scheduled(request_id, computed, added or (), request_id in resumed)


class BlockTables:
    def __init__(self, grouping: Grouping) -> None:
        self._grouping = grouping
        self._foreign = ForeignBlocks()
        self._watched: set[str] = set()  # the requests whose further steps matter
        self._alignment = alignment_of(grouping.groups)
        self.hash_block_size = self._alignment  # the steps in which vLLM's own cache hits

    def skim(self, output: Any, admissions: Mapping[str, Admission]) -> list[Scheduled]:
        """Follow the requests that at most gain blocks, as most do, and return the others."""
        eventful = [
            Scheduled(new.req_id, new.num_computed_tokens, new.block_ids, True)
            for new in output.scheduled_new_reqs
            if new.req_id in admissions
        ]
        cached = output.scheduled_cached_reqs
        resumed = resumed_requests(cached)
        if not (self._watched or resumed or self._foreign):
            return eventful
        counts = output.num_scheduled_tokens
        for request_id, added, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            admission = admissions.get(request_id)
            if admission is None:
                continue
            if computed + counts[request_id] >= admission.quiet_below or request_id in resumed:
                eventful.append(Scheduled(request_id, computed, added or (), request_id in resumed))
            elif added:
                self._grow(admission, added)
        return eventful

    def rest(self, admission: Admission, quiet_below: float) -> None:
        """Until that many tokens are computed, a step can only add to the request's blocks."""
        admission.quiet_below = quiet_below
        if quiet_below < math.inf or admission.is_foreign:
            self._watched.add(admission.request_id)
        else:
            self._watched.discard(admission.request_id)

    def forget(self, request_id: str) -> None:
        self._watched.discard(request_id)

    def stands_on_foreign_kv(self, admission: Admission, first: Scheduled, waited: bool) -> bool:
        """Whether a request starts with KV that neither vLLM's own hit nor our load vouches for.

        `waited` says that steps have passed since it got its blocks, as they do for a load.
        """
        excess = first.computed - admission.local_tokens - admission.loaded_tokens
        # vLLM leaves the last, partial block of its own hit out of `local_tokens`.
        may_be_local = excess < self._alignment and not excess % self.hash_block_size
        if excess > 0 and (waited or not may_be_local):
            return True
        return self._foreign.holds_any(
            block
            for table, shared in zip(first.blocks, self._shared_counts(admission), strict=True)
            for block in table[:shared]
        )

    def follow(self, admission: Admission, scheduled: Scheduled) -> None:
        if scheduled.starts:
            admission.blocks = list(map(list, scheduled.blocks))
            for table, shared in zip(admission.blocks, self._shared_counts(admission), strict=True):
                self._foreign.note_written(table[shared:], is_foreign=admission.is_foreign)
        elif scheduled.blocks:
            self._grow(admission, scheduled.blocks)

    def current(self, admission: Admission, output: Any) -> Sequence[list[int]]:
        """A step does not list the blocks that a window or a state has given back."""
        if self._grouping.is_plain:
            return admission.blocks
        return tuple(output.kv_connector_block_state.get_block_ids(admission.request_id))

    def note_states(
        self, admission: Admission, scheduled: Scheduled, output: Any, prompt_tokens: int
    ) -> None:
        """A block has the state at its end only if a step ends there, or vLLM says that it has."""
        request_id = scheduled.request_id
        ends = [scheduled.computed, scheduled.computed + output.num_scheduled_tokens[request_id]]
        offers = output.kv_connector_block_state.boundary_state_offloads.get(request_id, ())
        ends += [tokens for _, _, tokens in offers if self._is_in_place(admission, offers, tokens)]
        for end in ends:
            # After the prompt a step holds drafts, and the state takes them in unjudged.
            is_final = end <= prompt_tokens or not self._grouping.speculates
            if is_final and end % self._grouping.chunk_size == 0:
                admission.state_ends.add(end)

    def _grow(self, admission: Admission, blocks: Sequence[list[int]]) -> None:
        for table, added in zip(admission.blocks, blocks, strict=True):
            if admission.quiet_below < math.inf:  # otherwise `skim` may have left some out
                table += added
            self._foreign.note_written(added, is_foreign=admission.is_foreign)

    def _is_in_place(
        self, admission: Admission, offers: Sequence[tuple[int, int, int]], end: int
    ) -> bool:
        """vLLM also offers copies, which lie outside the request's table."""
        for number, block, tokens in offers:
            place = end // self._grouping.groups[number].block_size - 1
            if tokens == end and admission.blocks[number][place : place + 1] != [block]:
                return False
        return True

    def _shared_counts(self, admission: Admission) -> list[int]:
        return [admission.local_tokens // group.block_size for group in self._grouping.groups]
