# ruff: noqa: F401, F811 (fixtures are imported by name)
"""Dynamo's own consumer, in this process, on the socket of vLLM's own publisher."""

import asyncio
import tempfile

import pytest
from dynamo._core import SelectionService

from engines.lmcache.fixtures import path
from engines.lmcache.rig import BLOCK, prompt
from engines.lmcache.tier_rig import crowd_out, reporting_server, start_small, with_events
from engines.vllm.builders import lora_request, write_adapter
from support import wait_until

MODEL = "model"


class Router:
    def __init__(self, endpoint):
        self._service = SelectionService(indexer_threads=1)
        worker = {
            "worker_id": 1,
            "model_name": MODEL,
            "endpoint": "unused",
            "kv_events_endpoint": endpoint,
            "block_size": BLOCK,
            "max_num_batched_tokens": 2048,
        }
        self._call(self._service.upsert_worker, worker)

    @staticmethod
    def _call(method, body):
        async def call():
            return await method(body)

        return asyncio.run(call())

    def blocks(self, request, **identity):
        """The prefix on the GPU, and with LMCache's memory counted too."""
        asked = {"model_name": MODEL, "token_ids": request.tokens.tolist(), **identity}
        [worker] = self._call(self._service.overlap_scores, asked)["workers"]
        return worker["device_blocks"], worker["host_pinned_blocks"]

    def close(self):
        self._service.shutdown()


@pytest.fixture
def lora(tmp_path):
    return lora_request("sql", write_adapter(tmp_path / "a", "a"))


@pytest.fixture
def fleet(lora, start_small):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket
        endpoint = f"ipc://{folder}/events"
        engine = start_small(blocks=40, **with_events(publisher="zmq", endpoint=endpoint))
        router = Router(endpoint)

        def has_subscribed():
            probe = prompt(20)
            engine.run(probe)
            return router.blocks(probe)[0]

        wait_until(has_subscribed, "Dynamo's subscription")
        yield engine, router
        router.close()
        engine.scheduler.kv_event_publisher.shutdown()


def test_it_credits_the_worker_with_lmcache_s_tier_until_an_eviction(fleet, lora):
    engine, router = fleet
    request = prompt(100)
    engine.run(request, lora=lora)

    def credit():
        return router.blocks(request, lora_name="sql")

    engine.drain(until=lambda: credit() == (6, 6))
    engine.run(prompt(620))  # takes every block of the GPU's
    engine.drain(until=lambda: credit() == (0, 6))
    assert router.blocks(request) == router.blocks(request, lora_name="other") == (0, 0)
    crowd_out(engine, lambda: credit() == (0, 0))


def test_it_joins_the_tier_to_a_prefix_that_is_still_on_the_gpu(fleet):
    engine, router = fleet
    request = prompt(200)
    engine.run(request)
    engine.run(prompt(request.tokens[:48].tolist(), 572))
    engine.drain(until=lambda: router.blocks(request) == (3, 12))
