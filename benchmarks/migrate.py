"""Times `keyengine migrate apply` on a directory and on Redis, and writes the table.

The peer is the least that a re-key could do: one link, or one pipelined COPY of each value, for
names that it is handed. Usage: migrate.py OUT.md [ENTRIES...]
"""

import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from timing import machine, run_keyengine

from keyengine import KeyEngine, Request
from keyengine._util.batches import batched

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import RedisServer, write_config

CHUNK_SIZE, CHUNKS_A_REQUEST = 256, 8
PAYLOAD = bytes(128)
SETTINGS = {
    "model": "vlm",
    "kv_dtype": "bfloat16",
    "target": "lmcache-inprocess",
    "legacy": {"pythonhashseed": "0"},
}
GOALS = {"directory": 10_000, "Redis": 5_000}


def write_log(path: Path, entries: int) -> Iterator[str]:
    """Write the log, and give the legacy names of its chunks."""
    engine, rng = KeyEngine(SETTINGS), random.Random(0)
    rest = rng.choices(range(150_000), k=CHUNK_SIZE * CHUNKS_A_REQUEST - 1)
    rest_text = json.dumps(rest)[1:]
    with path.open("w") as log:
        for number in range(entries // CHUNKS_A_REQUEST):
            log.write(f'{{"tokens": [{number}, {rest_text}}}\n')
            yield from engine.legacy_keys(Request([number, *rest]))


def apply(folder: Path, url: str, entries: int) -> tuple[float, float]:
    config = write_config(folder / "config.toml", SETTINGS)
    arguments = ["--config", config, "--store", url, "--log", folder / "log", "--trust-log"]
    report, seconds, megabytes = run_keyengine("migrate", "apply", *arguments)
    assert report["promoted"]["entries"] == entries
    return seconds, megabytes


def on_directory(folder: Path, entries: int) -> tuple[float, float, float]:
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
    return *ours, time.perf_counter() - started


def on_redis(folder: Path, entries: int) -> tuple[float, float, float]:
    server = RedisServer(folder / "redis")
    try:
        names = write_log(folder / "log", entries)
        keys = [name + part for name in names for part in ("kv_bytes", "metadata")]
        for batch in batched(keys, 2000):
            server.client.mset(dict.fromkeys(batch, PAYLOAD))
        ours = apply(folder, server.url, entries)
        started = time.perf_counter()
        for batch in batched(keys, 2000):
            pipeline = server.client.pipeline(transaction=False)
            for key in batch:
                pipeline.copy(key, key + ".peer")
            pipeline.execute()
        return *ours, time.perf_counter() - started
    finally:
        server.kill()


def main(out: Path, sizes: list[int]) -> None:
    lines = [
        "# Migration speed",
        "",
        f"Written by `make bench-migrate` on {machine()}.",
        "",
        "The time is that of the whole `keyengine migrate apply --trust-log` command. The log has",
        f"requests of {CHUNKS_A_REQUEST} chunks of {CHUNK_SIZE} tokens, every entry is promoted to",
        f"its `lmcache-inprocess` name, and payloads are {len(PAYLOAD)} bytes. A link takes the",
        "same time for any size; Redis's `COPY` takes longer, and more memory, for real payloads.",
        "The bare loop only links or copies names that it is handed, in the same run. The goals",
        "are 10,000 entries a second on a directory, 5,000 on Redis, and under 500 MB.",
        "",
        "| store | entries | seconds | entries a second | peak memory | time over the bare loop's "
        "| goals |",
        "|---|---:|---:|---:|---:|---:|---|",
    ]
    for store, run in (("directory", on_directory), ("Redis", on_redis)):
        for entries in sizes:
            with tempfile.TemporaryDirectory() as folder:
                seconds, megabytes, bare = run(Path(folder), entries)
            is_met = entries / seconds >= GOALS[store] and megabytes < 500
            lines.append(
                f"| {store} | {entries:,} | {seconds:.1f} | {entries / seconds:,.0f} "
                f"| {megabytes:.0f} MB | {seconds / bare:.1f}x | {'met' if is_met else 'missed'} |"
            )
            print(lines[-1], flush=True)
    out.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(size) for size in sys.argv[2:]] or [100_000, 1_000_000])
