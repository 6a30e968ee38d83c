"""What vLLM's scheduler pays for a request's keys, against the hashes that it would pay for else.

Run `scheduler.py OUT` with tests/ on the PYTHONPATH: the vLLM objects are built as in the tests.
`connectors.py` times the whole of a connector, on an earlier vLLM.
"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
from results import Row, compare, save
from scheduler_growth import growths
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request as VLLMRequest

from engines.lmcache.rig import prompt
from engines.vllm.builders import build_config, build_request, lora_request, write_adapter
from engines.vllm.keyed.harness import digests, with_core
from keyengine import Request
from keyengine.adapters.vllm import VLLMAdapter

CHUNK = 256


def arrivals(folder: Path) -> Iterator[Row]:
    lora = lora_request("sql", write_adapter(folder, "weights"))
    adapter = VLLMAdapter(build_config(), chunk_size=CHUNK)
    database = ChunkedTokenDatabase(LMCacheEngineConfig.from_defaults(chunk_size=CHUNK))

    def against_lmcache(workload: str, source: VLLMRequest, goal: float | None, note: str) -> Row:
        tokens = list(source.all_token_ids)

        def plan() -> object:
            [chain] = adapter.track(source).start().reads
            return chain

        def builtin() -> object:
            return list(database.process_tokens(tokens, make_key=False))

        assert len(plan()) == len(builtin()) == 2048 // CHUNK
        peers = {f"LMCache {version('lmcache').partition('.post')[0]} builtin": builtin}
        return compare(workload, plan, peers, goal, note, seconds=3)

    yield against_lmcache(
        "a plain vLLM request of 2,048 tokens, to its plan",
        build_request(prompt(2048)),
        1.3,
        "keyengine is timed from `VLLMAdapter.track` to the plan, on a multimodal model: it checks "
        "the request's fields, looks for placeholders, and hashes. LMCache hashes a ready list.",
    )
    yield against_lmcache(
        "a vLLM request of 2,048 tokens with a salt, a LoRA and an image, to its plan",
        build_request(prompt(200, ("a photo", 576), 1272, cache_salt="acme"), lora=lora),
        None,
        "keyengine also lists the LoRA's folder and reads the state of its two files. LMCache "
        "still hashes the bare tokens.",
    )


def block_hashes() -> Row:
    tokens = random.Random(0).choices(range(100, 40_000), k=32_768)
    engine = with_core()
    core = engine.core
    stock_hasher = core.request_block_hasher
    sampling = SamplingParams(max_tokens=1)
    arrival = EngineCoreRequest(
        "long", np.array(tokens, np.int32), None, sampling, None, time.time(), None, None, None
    )

    def admit() -> list[bytes]:
        request, wave = core.preprocess_add_request(arrival)
        core.add_request(request, wave)
        engine.scheduler._get_local_prefix_cache_hit(request)
        core.abort_requests([request.request_id])
        return request.block_hashes

    unhashed = VLLMRequest("long", tokens, sampling, None)
    assert admit() == digests(engine, Request(tokens))
    assert len(stock_hasher(unhashed)) == len(tokens) // 16
    return compare(
        "`KeyedScheduler`, 32,768 tokens in blocks of 16",
        admit,
        {f"vLLM {version('vllm')} hasher": lambda: stock_hasher(unhashed)},
        10,
        "keyengine's time is all that a real `EngineCore` spends to build the request, queue it, "
        "look it up in an empty cache and drop it. vLLM's is its default hasher alone.",
        seconds=3,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save([*arrivals(Path(scratch)), block_hashes(), *growths()], sys.argv[1])
