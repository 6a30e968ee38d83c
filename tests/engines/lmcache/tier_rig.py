"""Engines that publish KV events, over a cache that is small enough to evict."""

import functools
from collections import defaultdict
from contextlib import closing

import pytest
import zmq
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored

from engines.lmcache.mp_server import MPServer
from engines.lmcache.rig import CHUNK, Engine, prompt
from keyengine.adapters.lmcache import stock
from support import wait_until

SMALL_GB = 2**-11  # about 128 chunks


class ReportingServer(MPServer):
    def start(self):
        # With metrics it would listen on every interface.
        quiet = {"--disable-observability": "--disable-metrics"}
        self._command = [quiet.get(word, word) for word in self._command]
        super().start()


@functools.cache
def _one_server(config, folder):
    server = ReportingServer(folder / "reporting" / "store", CHUNK, SMALL_GB, "auto")
    server.options["lmcache.mp.mp_transfer_mode"] = "lmcache_driven"  # a GPU's default
    config.add_cleanup(server.stop)
    return server


@pytest.fixture
def reporting_server(request, tmp_path_factory):
    if not stock.release().streams_kv_events:
        pytest.skip("this release's server reports no events")
    server = _one_server(request.config, tmp_path_factory.getbasetemp())
    url = f"tcp://127.0.0.1:{server.port}"
    with closing(stock.RequestClientFactory.create(url, context=zmq.Context.instance())) as client:
        client.clear().result(60)  # a full server drops a store
    return server


def with_events(**events):
    """Settings for the rig's `Engine`."""
    config = KVEventsConfig(enable_kv_cache_events=True, **{"publisher": "null"} | events)
    return {"prefix_caching": True, "parts": {"kv_events_config": config}}


@pytest.fixture
def start_small(request, path):
    if path == "mp":
        where = request.getfixturevalue("reporting_server").options
    else:
        where = {"lmcache.max_local_cpu_size": SMALL_GB}

    def start_engine(options=None, **settings):
        engine = Engine(path, where | (options or {}), **with_events() | settings)
        request.addfinalizer(engine.close)
        return engine

    return start_engine


def crowd_out(engine, is_gone):
    """Stores other prompts until LMCache's own policy has evicted."""

    def presses_and_sees():
        engine.run(prompt(500))
        return is_gone()

    # A server evicts a part of its memory each second, and only while that is nearly full.
    wait_until(presses_and_sees, "an eviction", 90)


class Listener:
    """Keeps what a router would: each medium's blocks, with all that was said of each."""

    def __init__(self, engine):
        self.blocks = defaultdict(dict)
        self.removals = []
        engine.scheduler.kv_event_publisher.publish = self._receive

    def _receive(self, batch):
        for event in batch.events:
            if isinstance(event, BlockStored):
                self._store(event)
            elif isinstance(event, BlockRemoved):
                self.removals.append(event)
                for name in event.block_hashes:
                    self.blocks[event.medium].pop(name, None)
            else:
                self.blocks.clear()

    def _store(self, event):
        size = event.block_size
        assert len(event.token_ids) == size * len(event.block_hashes) or event.medium == "GPU"
        parents = [event.parent_block_hash, *event.block_hashes]
        for at, name in enumerate(event.block_hashes):
            assert event.medium == "GPU" or name not in self.blocks[event.medium], "stored twice"
            said = {field: getattr(event, field) for field in event.__struct_fields__}
            for field in ("block_hashes", "extra_keys", "lookahead_token_ids"):
                if said.get(field):
                    said[field] = said[field][at]
            said["token_ids"] = event.token_ids[at * size : (at + 1) * size]
            said["parent_block_hash"] = parents[at]
            del said["medium"]
            self.blocks[event.medium][name] = said

    def tokens_held(self, request, medium="CPU"):
        """The length of the prefix that a walk from the root finds."""
        tokens = request.tokens.tolist()
        children = {
            (said["parent_block_hash"], *said["token_ids"]): name
            for name, said in self.blocks[medium].items()
        }
        size = next((said["block_size"] for said in self.blocks[medium].values()), 1)
        parent, found = None, 0
        while (parent := children.get((parent, *tokens[found : found + size]))) is not None:
            found += size
        return found
