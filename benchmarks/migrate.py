"""Times `keyengine migrate apply` on each kind of store, and writes the table.

The peer is the least that a re-key could do: one link, or one copy of each value, for names that it
is handed. Usage: migrate.py OUT.md [STORE=ENTRIES | ENTRIES]...
"""

import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from timing import machine

from keyengine import KeyEngine, Request
from keyengine._util.batches import batched

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from seaweed import BucketWriter, Seaweed, confine_aws, weed
from support import RedisCluster, RedisServer, write_config

CHUNK_SIZE, CHUNKS_A_REQUEST = 256, 8
PAYLOAD = bytes(128)
SETTINGS = {
    "model": "vlm",
    "kv_dtype": "bfloat16",
    "target": "lmcache-inprocess",
    "legacy": {"pythonhashseed": "0"},
}
MOST_TIMES, MOST_MEGABYTES = 3, 500
S3_THREADS = 16


class Applied(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


class Row(NamedTuple):
    ours: Applied
    bare_seconds: float


def write_log(path: Path, entries: int) -> Iterator[str]:
    """Write the log, and give the legacy names of its chunks."""
    engine, rng = KeyEngine(SETTINGS), random.Random(0)
    rest = rng.choices(range(150_000), k=CHUNK_SIZE * CHUNKS_A_REQUEST - 1)
    rest_text = json.dumps(rest)[1:]
    with path.open("w") as log:
        for number in range(entries // CHUNKS_A_REQUEST):
            log.write(f'{{"tokens": [{number}, {rest_text}}}\n')
            yield from engine.legacy_keys(Request([number, *rest]))


def peaks_of_family(pid: int) -> dict[int, int]:
    """The peak resident kibibytes of a process and of its descendants."""
    peaks = {}
    with suppress(OSError, TypeError):  # it has ended
        peaks[pid] = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                peaks |= peaks_of_family(int(child))
    return peaks


def apply(folder: Path, url: str, entries: int) -> Applied:
    config = write_config(folder / "config.toml", SETTINGS)
    arguments = ["--config", config, "--store", url, "--log", folder / "log", "--trust-log"]
    command = [sys.executable, "-m", "keyengine", "migrate", "apply", *arguments, "--json"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    started = time.perf_counter()
    peaks: dict[int, int] = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        while process.returncode is None:
            peaks |= peaks_of_family(process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        seconds = time.perf_counter() - started
        printed, warned = process.communicate()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert process.returncode == 0, warned
    assert json.loads(printed)["promoted"]["entries"] == entries
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Applied(seconds, cpu_seconds, sum(peaks.values()) * 1024 / 1e6)


def on_directory(folder: Path, entries: int) -> Row:
    store = folder / "store"
    store.mkdir()
    files = [f"{store}/{name}.data" for name in write_log(folder / "log", entries)]
    for file in files:
        Path(file).write_bytes(PAYLOAD)
    os.sync()
    ours = apply(folder, str(store), entries)
    started = time.perf_counter()
    for file in files:
        os.link(file, file + ".peer")
    return Row(ours, time.perf_counter() - started)


def redis_keys(folder: Path, entries: int) -> list[str]:
    names = write_log(folder / "log", entries)
    return [name + part for name in names for part in ("kv_bytes", "metadata")]


def on_redis(folder: Path, entries: int) -> Row:
    server = RedisServer(folder / "redis")
    try:
        keys = redis_keys(folder, entries)
        for batch in batched(keys, 2000):
            server.client.mset(dict.fromkeys(batch, PAYLOAD))
        ours = apply(folder, server.url, entries)
        started = time.perf_counter()
        for batch in batched(keys, 2000):
            pipeline = server.client.pipeline(transaction=False)
            for key in batch:
                pipeline.copy(key, key + ".peer")
            pipeline.execute()
        return Row(ours, time.perf_counter() - started)
    finally:
        server.kill()


def on_cluster(folder: Path, entries: int) -> Row:
    cluster = RedisCluster(folder / "cluster")

    def set_all(values: dict[str, bytes]) -> None:
        pipeline = cluster.client.pipeline()
        for key, value in values.items():
            pipeline.set(key, value)
        pipeline.execute()

    try:
        keys = redis_keys(folder, entries)
        for batch in batched(keys, 2000):
            set_all(dict.fromkeys(batch, PAYLOAD))
        ours = apply(folder, cluster.url, entries)
        started = time.perf_counter()
        for batch in batched(keys, 2000):
            pipeline = cluster.client.pipeline()
            for key in batch:
                pipeline.get(key)
            set_all({f"{k}.peer": v for k, v in zip(batch, pipeline.execute(), strict=True)})
        return Row(ours, time.perf_counter() - started)
    finally:
        cluster.kill()


def on_s3(folder: Path, entries: int) -> Row:
    def copy(key: str) -> None:
        source = {"Bucket": server.bucket, "Key": key}
        server.client.copy_object(Bucket=server.bucket, Key=f"{key}.peer", CopySource=source)

    with confine_aws():
        server = Seaweed(folder / "s3")
        try:
            with server.as_the_endpoint():
                names = list(write_log(folder / "log", entries))
                BucketWriter(server.url).write(dict.fromkeys(names, PAYLOAD))
                ours = apply(folder, f"s3://{server.bucket}", entries)
            started = time.perf_counter()
            with ThreadPoolExecutor(S3_THREADS) as threads:
                list(threads.map(copy, names))
            return Row(ours, time.perf_counter() - started)
        finally:
            server.kill()


class Kind(NamedTuple):
    label: str
    run: Callable[[Path, int], Row]
    sizes: list[int]
    has_goal: bool


KINDS = {
    "directory": Kind("directory", on_directory, [1_000_000], True),
    "redis": Kind("Redis", on_redis, [1_000_000], True),
    "cluster": Kind("Redis Cluster", on_cluster, [48_000], False),
    "s3": Kind("S3 (SeaweedFS)", on_s3, [4_000], False),
}
INTRODUCTION = f"""\
The time is that of the whole `keyengine migrate apply --trust-log` command. The log has requests of
{CHUNKS_A_REQUEST} chunks of {CHUNK_SIZE} tokens, with no times or outcomes. Every entry is promoted
to its `lmcache-inprocess` name, and payloads are {len(PAYLOAD)} bytes. A link takes the same time
for any size; a copy takes longer, and more of Redis's memory, for real payloads.

The bare loop runs next, in one process, on names that it is handed: a link, a pipelined `COPY`, on
a cluster of three a pipelined `GET` and `SET`, and on S3 `CopyObject` from {S3_THREADS} threads.
The servers share the machine. CPU time and memory are sums over the command's processes, and shared
pages count in each. The load is the minute's average when the row ends; this run adds about 1 to 2.

The goal on a directory and on Redis, at a million entries, is {MOST_TIMES} times the bare loop's
time and under {MOST_MEGABYTES} MB.

| store | entries | seconds | CPU seconds | bare loop's seconds | ratio | memory | load | goal |
|---|---:|---:|---:|---:|---:|---:|---:|---|"""


def measure(kind: Kind, entries: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        ours, bare = kind.run(Path(folder), entries)
        load, _, _ = os.getloadavg()
    is_met = ours.seconds <= MOST_TIMES * bare and ours.megabytes < MOST_MEGABYTES
    goal = ("met" if is_met else "missed") if kind.has_goal and entries >= 1_000_000 else "-"
    return (
        f"| {kind.label} | {entries:,} | {ours.seconds:.1f} | {ours.cpu_seconds:.1f} | {bare:.1f} "
        f"| {ours.seconds / bare:.1f}x | {ours.megabytes:.0f} MB | {load:.1f} | {goal} |"
    )


def runs(arguments: list[str]) -> Iterator[tuple[Kind, int]]:
    """A bare number stands for a directory and Redis."""
    for argument in arguments:
        name, _, entries = argument.rpartition("=")
        for each in [name] if name else ["directory", "redis"]:
            yield KINDS[each], int(entries)
    if not arguments:
        for name, kind in KINDS.items():
            if name == "s3" and not weed():
                print("S3 is left out, since seaweedfs is not installed", file=sys.stderr)
            else:
                yield from ((kind, entries) for entries in kind.sizes)


def main(out: Path, arguments: list[str]) -> None:
    origin = f"Written by `make bench-migrate` on {machine()}, with {os.cpu_count()} cores."
    lines = ["# Migration speed", "", origin, "", INTRODUCTION]
    for kind, entries in runs(arguments):
        lines.append(measure(kind, entries))
        print(lines[-1], flush=True)
    out.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
