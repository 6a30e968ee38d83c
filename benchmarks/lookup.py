"""Races the lookup service against a bare ZMQ echo and LMCache's, and writes the page OUT.

Run `make bench-lookup`. Every server is a real process on an ipc socket.
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import zmq
from lookup_peers import CHUNK, PROMPT, TOKENS, echo_client, lmcache_client
from timing import machine

from keyengine import KeyEngine, Request
from keyengine.stores import open_store
from keyengine.wire import Client
from keyengine.wire.calls import Caller

ROUNDS, CALLS_A_TURN = 200, 10
OURS, OURS_BY_KEYS = "keyengine, by request", "keyengine, by keys"
THEIRS = {
    "LMCache, fs backend": "lmcache-fs",
    "LMCache, fs backend with `use_exists_sync`": "lmcache-fs-sync",
    "LMCache, in-memory backend": "lmcache-memory",
}
ECHO, STORE = "bare ZMQ echo", "the directory store alone"

PAGE = """\
# Lookup benchmark

`make bench-lookup` writes this page. One client asks how much of a {tokens:,}-token prompt is
cached, and all {chunks} chunks are.

| contender | p50 (µs) | p99 (µs) | lookups a second | p50 against the first row |
|---|---:|---:|---:|---:|
{rows}

| goal for "{ours}", at p50 | limit (µs) | share of the limit | met |
|---|---:|---:|---|
{goals}

## Method

- Each server is its own process on an ipc socket. Lookups start from a Python list of token ids,
  and their time includes packing and hashing, on whichever side does that.
- "By request" sends the tokens. "By keys" hashes in the client and sends digests, as LMCache does.
- LMCache runs its own lookup client, lookup server and engine, with its default hash. Its fs
  backend asks a directory, as keyengine does here: by default through an event loop, one chunk at
  a time, and directly under `use_exists_sync`. Its in-memory backend asks a dict, which is less
  work. Its server also pins what it finds, which keyengine's does not.
- The echo is pyzmq returning the {size:,} bytes of the call by request. It carries them both ways,
  and a lookup only one way. The store's row is `contains` on the names, in the caller's process.
- There are {rounds} rounds. In each, every contender in turn makes one untimed call and {calls}
  timed ones, so that a busy moment hits them all alike. Every answer is checked.
- Lookups a second is the inverse of the mean time: one client, with one call in flight.

Measured on {machine}, with {cores} cores and a load average of {load:.1f} at the start.
LMCache {lmcache}, pyzmq {pyzmq}, libzmq {libzmq}.
"""


def start_peer(stack: ExitStack, kind: str, root: Path) -> Path:
    (folder := root / kind).mkdir()
    command = [sys.executable, Path(__file__).with_name("lookup_peers.py"), kind, folder]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
    deadline = time.monotonic() + 300
    while not (folder / "ready").exists():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            sys.exit(f"the {kind} server did not start")
        time.sleep(0.1)
    return folder


def start_ours(stack: ExitStack, engine: KeyEngine, root: Path) -> Client:
    endpoint, config = f"ipc://{root}/socket", engine.config
    command = [sys.executable, "-m", "keyengine", "serve", "--model", config.model]
    command += ["--kv-dtype", config.kv_dtype, "--store", str(root / "kv"), "--bind", endpoint]
    stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
    return stack.enter_context(Client(engine, endpoint, timeout=60))


def sample(contenders: dict[str, Callable[[], int]]) -> dict[str, list[float]]:
    """Each call's time in microseconds. Unlike `timing.race` it keeps them all, for the p99."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    gc.collect()
    gc.freeze()  # or a collection would walk all that importing torch has made
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            run()
            for _ in range(CALLS_A_TURN):
                start = time.perf_counter_ns()
                tokens = run()
                samples[name].append((time.perf_counter_ns() - start) / 1000)
                if tokens != TOKENS:
                    sys.exit(f"{name} found {tokens} of {TOKENS} tokens")
    return samples


def main(out: Path) -> None:
    load = os.getloadavg()[0]
    engine = KeyEngine({"model": "m", "kv_dtype": "bfloat16", "chunk_size": CHUNK})
    names = engine.keys(Request(PROMPT)).texts()
    frames = Caller(engine).lookup(Request(PROMPT)).frames
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = open_store(root / "kv", create=True)
        for name in names:
            store.put(name, b"kv")
        client = start_ours(stack, engine, root)
        samples = sample(
            {
                OURS: lambda: client.lookup(Request(PROMPT)).tokens,
                OURS_BY_KEYS: lambda: client.lookup(engine.keys(Request(PROMPT))).tokens,
                **{
                    name: lmcache_client(start_peer(stack, kind, root))
                    for name, kind in THEIRS.items()
                },
                ECHO: echo_client(start_peer(stack, "echo", root), frames),
                STORE: lambda: sum(store.contains(names)) * CHUNK,
            }
        )
    p50 = {name: statistics.median(times) for name, times in samples.items()}
    limits = {
        "at most 3 times the echo, plus the store's own time": 3 * p50[ECHO] + p50[STORE],
        "faster than the fastest LMCache row": min(p50[name] for name in THEIRS),
    }
    page = PAGE.format(
        rows="\n".join(
            f"| {name} | {p50[name]:,.0f} | {statistics.quantiles(times, n=100)[98]:,.0f} "
            f"| {1e6 / statistics.fmean(times):,.0f} | {p50[name] / p50[OURS]:.2f}x |"
            for name, times in samples.items()
        ),
        goals="\n".join(
            f"| {goal} | {limit:,.0f} | {p50[OURS] / limit:.0%} "
            f"| {'yes' if p50[OURS] < limit else 'no'} |"
            for goal, limit in limits.items()
        ),
        ours=OURS,
        tokens=TOKENS,
        chunks=len(names),
        size=sum(map(len, frames)),
        rounds=ROUNDS,
        calls=CALLS_A_TURN,
        machine=machine(),
        cores=os.cpu_count(),
        load=load,
        lmcache=version("lmcache"),
        pyzmq=zmq.__version__,
        libzmq=zmq.zmq_version(),
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(page)
    print(page)
    if p50[OURS] >= min(limits.values()):
        sys.exit("a goal was missed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
