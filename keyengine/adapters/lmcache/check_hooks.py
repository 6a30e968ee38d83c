"""What a check needs of vLLM's scheduler, beyond what vLLM offers a connector.

A load error would not do as a rejection. It leaves the blocks in vLLM's cache, does not rewind the
newer model runner or a step in flight, and by default fails the request. A preemption does all
that right.
"""

import time
from collections.abc import Callable, Collection
from typing import Any

from vllm.v1.request import RequestStatus

from keyengine.adapters.vllm.releases import Release


class SchedulerHooks:
    """`before_output` gets each step and its workers' report before vLLM sees either."""

    def __init__(
        self,
        scheduler: Any,
        before_output: Callable[[Any, Any], None],
        before_reset: Callable[[], None],
    ) -> None:
        self.held: set[str] = set()  # requests whose blocks stay out of vLLM's cache
        self.cold: set[str] = set()  # requests that get no hit from it
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        self._precede_outputs(before_output)
        self._precede_resets(before_reset)
        self._guard_prefix_cache()

    def release(self, request: Any) -> None:
        """Let vLLM cache its blocks. It may end before vLLM would come to that."""
        self.held.discard(request.request_id)
        if request.status == RequestStatus.RUNNING:
            final = request.num_computed_tokens - request.num_output_placeholders
            self._manager.cache_blocks(request, min(final, request.num_tokens))

    def start_anew(self, request: Any) -> bool:
        """Drop a request's blocks and unsent tokens. False if it has to be running first."""
        if stats := request.prefill_stats:
            stats.set(request.num_prompt_tokens, 0, 0)
        if request.status != RequestStatus.RUNNING:
            # vLLM has preempted it, and would still deliver what was in flight.
            request.drop_stale_output |= request.num_stale_output_tokens > 0
            return False
        scheduler = self._scheduler
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
        if Release.installed() < (0, 34):
            # So that the older model runner is sent its tokens again.
            scheduler.prev_step_scheduled_req_ids.discard(request.request_id)
        return True

    def evict_all(self) -> None:
        """Unlike a reset, this works while requests run."""
        cached = {block.block_id for block in self._pool.blocks if block.block_hash is not None}
        self._manager.evict_blocks(cached)

    def pin(self, numbers: Collection[int]) -> None:
        self._pool.touch([self._pool.blocks[number] for number in numbers])

    def unpin(self, numbers: Collection[int]) -> None:
        # As vLLM frees them: the end of a prefix is evicted before its start.
        self._pool.free_blocks([self._pool.blocks[number] for number in numbers][::-1])

    def _precede_outputs(self, before_output: Callable[[Any, Any], None]) -> None:
        update = self._scheduler.update_from_output

        def judge_and_update(scheduler_output: Any, model_runner_output: Any) -> Any:
            transfers = model_runner_output.kv_connector_output
            before_output(scheduler_output, transfers and transfers.kv_connector_worker_meta)
            return update(scheduler_output, model_runner_output)

        self._scheduler.update_from_output = judge_and_update

    def _precede_resets(self, before_reset: Callable[[], None]) -> None:
        reset = self._manager.reset_prefix_cache

        def tell_and_reset() -> Any:
            before_reset()
            return reset()

        self._manager.reset_prefix_cache = tell_and_reset

    def _guard_prefix_cache(self) -> None:
        manager = self._manager
        cache = manager.coordinator.cache_blocks
        look_up = manager.get_computed_blocks

        def cache_unless_held(request: Any, num_computed_tokens: int) -> None:
            if request.request_id not in self.held:
                cache(request, num_computed_tokens)

        def look_up_unless_cold(request: Any, *arguments: Any, **keywords: Any) -> Any:
            if request.request_id in self.cold:
                return manager.empty_kv_cache_blocks, 0, 0
            return look_up(request, *arguments, **keywords)

        manager.coordinator.cache_blocks = cache_unless_held
        manager.get_computed_blocks = look_up_unless_cold
