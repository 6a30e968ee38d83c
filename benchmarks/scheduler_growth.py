"""What one step of a request costs vLLM's scheduler in keyengine, for a short and a long prompt."""

import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

from results import Growth
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import RequestStatus, StreamingUpdate

from engines.lmcache.rig import BLOCK, prompt, text
from engines.lmcache.test_planner import as_new
from engines.vllm.builders import IMAGE_TOKEN, build_config, build_request, content_id, to_feature
from engines.vllm.keyed.harness import keyed
from keyengine import Media, Request
from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.planner import Planner
from keyengine.adapters.lmcache.transfers import Policy
from keyengine.adapters.vllm import VLLMAdapter

SIZES = (1_000, 100_000)
ROUNDS, DECODED, PARTS, CHUNK = 15, 512, 32, 256


class EmptyCache:
    def poll(self, *_: Any) -> int:
        return 0

    def settle(self, *_: Any) -> None:
        pass


def illustrated(tokens: int) -> Request:
    """A prompt with an image in every 500 tokens."""
    return prompt(*[part for at in range(tokens // 500) for part in ((f"{at}", 100), 400)])


def timed(work: Callable[[], object]) -> int:
    gc.disable()
    try:
        start = time.thread_time_ns()
        work()
        return time.thread_time_ns() - start
    finally:
        gc.enable()


def at_both_sizes(work: str, one_round: Callable[[Request], float]) -> Growth:
    """Steps make a request longer, so each round starts a new one."""
    short, long = map(illustrated, SIZES)
    growth = Growth(work, SIZES, [], [])
    for _ in range(ROUNDS):
        growth.small.append(one_round(short))
        growth.large.append(one_round(long))
    return growth


def decode_in_connector(adapter: VLLMAdapter, asked: Request) -> float:
    policy = Policy(stores=True, stores_decode=True)
    planner = Planner(adapter, EmptyCache(), policy, Grouping.plain(BLOCK, CHUNK))
    request = build_request(asked)
    name = request.request_id
    planner.match(request, 0)
    planner.allocated(request, (), 0)
    prefill = SchedulerOutput.make_empty()
    prefill.scheduled_new_reqs.append(as_new(request, [1] * -(-request.num_tokens // BLOCK)))
    prefill.num_scheduled_tokens[name] = request.num_tokens
    planner.step(prefill)
    output = SchedulerOutput.make_empty()
    output.num_scheduled_tokens[name] = 1
    cached = output.scheduled_cached_reqs
    cached.req_ids = [name]
    stores = []

    def decode() -> None:
        for computed in range(request.num_tokens, request.num_tokens + DECODED):
            request.append_output_token_ids(7)
            cached.num_computed_tokens = [computed]
            cached.new_block_ids = [None if computed % BLOCK else ([1],)]
            stores.extend(planner.step(output).stores)

    spent = timed(decode)
    assert len(stores) == DECODED // CHUNK
    planner.finish(request)
    return spent / DECODED


def decode_keyed(scheduler: Any, asked: Request) -> float:
    request = build_request(asked)
    scheduler.add_request(request)
    spent = timed(lambda: [request.append_output_token_ids(7) for _ in range(DECODED)])
    _end(scheduler, request)
    return spent / DECODED


def stream_keyed(scheduler: Any, asked: Request) -> float:
    request = build_request(asked, resumable=True)
    scheduler.add_request(request)
    tokens = [IMAGE_TOKEN] * 16 + text(16)
    images = [to_feature(Media(content_id(f"frame {at}"), 0, 16)) for at in range(PARTS)]
    parts = [StreamingUpdate([image], tokens, 1, 0.0, request.sampling_params) for image in images]

    def stream() -> None:
        for part in parts:
            request.num_computed_tokens = request.num_tokens
            request.append_output_token_ids(7)
            scheduler._update_request_as_session(request, part)

    spent = timed(stream)
    assert len(request.mm_features) == len(asked.mm) + PARTS
    _end(scheduler, request)
    return spent / PARTS


def _end(scheduler: Any, request: Any) -> None:
    assert len(request.block_hashes) == request.num_tokens // BLOCK
    assert not scheduler.bypasses
    scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)


def growths() -> Iterator[Growth]:
    adapter = VLLMAdapter(build_config(), chunk_size=CHUNK)
    scheduler = keyed().scheduler
    scheduler.max_model_len = 2 * max(SIZES)
    yield at_both_sizes(
        "a decode step in a connector that stores it, by the prompt's tokens",
        lambda asked: decode_in_connector(adapter, asked),
    )
    yield at_both_sizes(
        "a generated token under `KeyedScheduler`", lambda asked: decode_keyed(scheduler, asked)
    )
    yield at_both_sizes(
        "a streamed part with an image, under `KeyedScheduler`",
        lambda asked: stream_keyed(scheduler, asked),
    )
