"""A stock LMCache fleet, as far as a store sees one. tests/engines checks this against LMCache."""

import os
from pathlib import Path

import redis

from keyengine import KeyEngine
from keyengine.logs import read_log
from keyengine.migration import Migration
from keyengine.stores import open_store
from support import BASE, write_config, write_log

HEADER = b"header:"


class StockWriter:
    """Writes as LMCache's backends do, without going through keyengine's stores."""

    def __init__(self, url, path="inprocess", local_disk=False):
        self._path, self._local_disk, self._folder, self._redis = path, local_disk, None, None
        if not str(url).startswith("redis://"):
            self._folder = Path(url)
        elif (client := redis.Redis.from_url(url)).info()["cluster_enabled"]:
            self._redis = redis.RedisCluster.from_url(url)
        else:
            self._redis = client

    @staticmethod
    def whole(kv, path="inprocess"):
        return HEADER + kv if path == "inprocess" else kv

    def write(self, entries):
        if self._redis is None:
            for name, kv in entries.items():
                self._write_file(name, kv)
            return
        pipeline = self._redis.pipeline(transaction=False)
        for name, kv in entries.items():
            parts = {"kv_bytes": kv, "metadata": HEADER} if self._path == "inprocess" else {"": kv}
            for suffix, value in parts.items():
                pipeline.set(name + suffix, value)
        pipeline.execute()

    def _write_file(self, name, kv):
        if self._local_disk:
            (self._folder / (name.replace("/", "-") + ".pt")).write_bytes(kv)
            return
        marked = name.replace("@", "@0x", 1) if self._path == "mp" else name
        file = self._folder / (marked.replace("/", "-SEP-") + ".data")
        file.with_suffix(".tmp").write_bytes(self.whole(kv, self._path))
        os.replace(file.with_suffix(".tmp"), file)

    def write_foreign(self, name):
        if self._redis is None:
            (self._folder / name).write_bytes(b"foreign")
        else:
            self._redis.set(name, b"foreign")


def contents(url):
    with open_store(url) as store:
        return {entry.name: store.read(entry) for entry, _ in store.scan()}


class Deployment:
    """A store that stock LMCache filled from `records`, with its config and log."""

    def __init__(self, url, folder, records, local_disk=False, **settings):
        legacy = {"vllm": False} | settings.pop("legacy", {})
        self.url, self.settings = url, BASE | {"chunk_size": 8, "legacy": legacy} | settings
        self.engine = KeyEngine(self.settings)
        self.config = write_config(folder / "config.toml", self.settings)
        self.log = write_log(folder / "requests.jsonl", records)
        self.writer = StockWriter(url, self.engine.config.legacy.path, local_disk)
        self.requests = [entry.known for entry in read_log(self.log)]
        written = {}
        for request, record in zip(self.requests, records, strict=True):
            if not record.get("bypassed"):
                names = self.engine.stored_names(self.engine.legacy_keys(request), all_shards=True)
                written |= {name: name.encode() for name in names}
        self.writer.write(written)

    def migration(self, engine=None, **options):
        return Migration(engine or self.engine, open_store(self.url), **options)

    def apply(self, trust_log=True, engine=None, progress=None, **options):
        migration = self.migration(engine, progress=progress)
        return migration.apply(read_log(self.log), trust_log=trust_log, **options)

    def arguments(self, verb):
        log = ["--log", self.log, "--trust-log"] if verb in ("plan", "apply") else []
        return ["migrate", verb, "--config", self.config, "--store", self.url, *log]

    def cached(self, request):
        """For each chunk, whether it is there under schema 2."""
        return open_store(self.url).contains(self.engine.stored_names(self.engine.keys(request)))

    def expected_after_apply(self):
        """The whole store after a clean run, if every entry is promotable."""
        engine, expected = self.engine, {}
        for request in self.requests:
            old = engine.stored_names(engine.legacy_keys(request), all_shards=True)
            new = engine.stored_names(engine.keys(request), all_shards=True)
            for old_name, new_name in zip(old, new, strict=True):
                payload = StockWriter.whole(old_name.encode(), engine.config.legacy.path)
                expected[old_name] = expected[new_name] = payload
        return expected


def plain_records(count, chunks):
    return [{"tokens": [number, *range(8 * chunks - 1)]} for number in range(count)]


def reasons(report):
    return {reason: tally.entries for reason, tally in report.skipped.items()}
