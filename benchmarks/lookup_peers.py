"""The peers of lookup.py. `lookup_peers.py KIND FOLDER` serves one until standard input closes."""

import os
import random
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

TOKENS, CHUNK = 32_768, 256
PROMPT = random.Random(0).choices(range(150_000), k=TOKENS)

os.environ["LMCACHE_LOG_LEVEL"] = "ERROR"


def serve_echo(folder: Path) -> None:
    router = zmq.Context().socket(zmq.ROUTER)
    router.bind(f"ipc://{folder}/socket")

    def echo() -> None:
        while True:
            router.send_multipart(router.recv_multipart())

    threading.Thread(target=echo, daemon=True).start()


def echo_client(folder: Path, frames: tuple[bytes, bytes]) -> Callable[[], int]:
    dealer = zmq.Context.instance().socket(zmq.DEALER)
    dealer.linger, dealer.rcvtimeo = 0, 60_000
    dealer.connect(f"ipc://{folder}/socket")

    def echo() -> int:
        dealer.send_multipart(frames)
        return TOKENS if len(dealer.recv_multipart()[-1]) == len(frames[-1]) else 0

    return echo


def lmcache_setup(**backend: Any) -> tuple[Any, Any]:
    import torch
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.metadata import LMCacheMetadata

    torch.set_num_threads(1)
    config = LMCacheEngineConfig.from_defaults(chunk_size=CHUNK, max_local_cpu_size=0.1, **backend)
    return config, LMCacheMetadata("m", 1, 1, 0, 0, torch.bfloat16, (1, 2, CHUNK, 1, 8))


class NoGpu:
    """A lookup never reads KV, so the entries may hold whatever their buffers did."""

    def batched_from_gpu(self, *_: object, **__: object) -> None:
        pass


def serve_lmcache(folder: Path, kind: str) -> None:
    from lmcache.inprocess.v1.cache_engine import LMCacheEngineBuilder
    from lmcache.inprocess.v1.lookup_client.lmcache_lookup_client import LMCacheLookupServer
    from lmcache.inprocess.v1.rpc.zmq_transport import ZmqRouterServerTransport

    on_disk = {"local_cpu": False, "remote_url": f"fs://host:0{folder}/kv"}
    backends = {
        "lmcache-fs": on_disk,
        "lmcache-fs-sync": on_disk | {"extra_config": {"use_exists_sync": True}},
        "lmcache-memory": {},
    }
    config, metadata = lmcache_setup(**backends[kind])
    engine = LMCacheEngineBuilder.get_or_create(
        "lookup", config, metadata, NoGpu(), lambda *_: None, lambda value, _: value
    )
    engine.post_init()
    engine.store(PROMPT)
    deadline = time.monotonic() + 60
    while engine.lookup(PROMPT) < TOKENS and time.monotonic() < deadline:
        time.sleep(0.1)  # it writes in the background
    LMCacheLookupServer(engine, metadata, ZmqRouterServerTransport(f"{folder}/socket"))


def lmcache_client(folder: Path) -> Callable[[], int]:
    from lmcache.inprocess.v1.lookup_client.lmcache_lookup_client import LMCacheLookupClient
    from lmcache.inprocess.v1.rpc.zmq_transport import SocketParams, ZmqReqRepClientTransport

    transport = ZmqReqRepClientTransport([SocketParams(f"{folder}/socket", 0)], 60_000)
    client = LMCacheLookupClient(*lmcache_setup(), transport)
    return lambda: client.lookup(PROMPT, "request")


if __name__ == "__main__":
    kind, folder = sys.argv[1], Path(sys.argv[2])
    if kind == "echo":
        serve_echo(folder)
    else:
        serve_lmcache(folder, kind)
    (folder / "ready").touch()
    sys.stdin.read()
    os._exit(0)  # LMCache's threads do not end by themselves
